//! An observed program's traffic, from the totals that the kernel keeps for each socket.

use std::collections::HashMap;

use zklb_log::access::Volume;

/// The bytes of each open connection so far, by the kernel's cookie for its socket.
pub(crate) type Sample = HashMap<u64, Volume>;

/// What has passed between two samples. The last bytes of a connection that closed between them are missed.
pub(crate) fn between(earlier: &Sample, later: &Sample) -> Volume {
    let mut passed = Volume::default();
    for (socket, now) in later {
        let before = earlier.get(socket).copied().unwrap_or_default();
        passed += Volume {
            bytes_in: now.bytes_in.saturating_sub(before.bytes_in),
            bytes_out: now.bytes_out.saturating_sub(before.bytes_out),
        };
    }
    passed
}

//! Keys with one owner.

use std::sync::{Arc, Mutex};

use tokio::time::sleep;
use zklb_sim::keys::{Costs, Ledger, edit, run, serve};
use zklb_sim::{Cluster, Network, SimServer, eventually, eventually_eq, spread};

use crate::{QUIET, ms, with_seeds};

fn names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("key-{number}")).collect()
}

fn sessions(cluster: &Cluster, servers: &[SimServer]) -> Vec<u32> {
    servers.iter().map(|server| cluster.published(server).iter().sum()).collect()
}

#[test]
fn no_key_has_two_owners_and_no_planned_move_loses_anything() {
    for seed in 0..3 {
        let outcome = run(seed, 10);
        assert!(outcome.violations.is_empty() && outcome.moves > 0, "seed {seed}: {outcome:?}");
    }
}

#[test]
fn keys_of_unequal_sizes_fill_a_server_that_joins_and_then_stay() {
    with_seeds(0..2, Network::LAN, async |cluster| {
        let ledger = Arc::<Mutex<Ledger>>::default();
        let mut servers = vec![serve(&cluster, cluster.settings(), &ledger)];
        // The keys have 4, 3, 2 and 1 sessions, three of each.
        let _clients =
            [12, 9, 6, 3].map(|keys| edit(&cluster, cluster.service(), &names(keys), &ledger));
        eventually_eq("the sessions", [30], || sessions(&cluster, &servers)).await;
        servers.extend([(); 2].map(|()| serve(&cluster, cluster.settings(), &ledger)));
        sleep(QUIET).await;
        let (counts, moves) = (sessions(&cluster, &servers), ledger.lock().unwrap().moves);
        assert!(spread(&counts) <= 3, "{counts:?}");

        sleep(QUIET).await;
        let ledger = ledger.lock().unwrap();
        assert!(ledger.moves == moves && moves <= 12, "{moves} and then {}", ledger.moves);
        assert_eq!(
            ledger.costs,
            Costs { opened_without_state: 12, catch_ups: 30, ..Costs::default() }
        );
        assert_eq!(ledger.violations, [""; 0]);
    });
}

#[test]
fn the_znodes_of_unused_keys_are_removed_even_if_their_owner_has_died() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let ledger = Arc::<Mutex<Ledger>>::default();
        let servers = [(); 2].map(|()| serve(&cluster, cluster.settings(), &ledger));
        eventually("the records", || servers.iter().all(|it| !cluster.published(it).is_empty()))
            .await;
        let client = edit(&cluster, cluster.service(), &names(6), &ledger);
        eventually_eq("the sessions", [3, 3], || sessions(&cluster, &servers)).await;
        let count = |folder| cluster.model.peek_children(&format!("/zklb/work/{folder}")).len();
        assert_eq!((count("keys"), count("key-claims")), (6, 2));

        client.kill();
        servers[0].kill();
        sleep(ms(10_000)).await;
        assert_eq!(count("keys"), 6);
        eventually_eq("the znodes", (0, 1), || (count("keys"), count("key-claims"))).await;
    });
}

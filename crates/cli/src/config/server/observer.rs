//! The configuration of an observer: `work-server --observe`.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use zklb_log::warn;
use zklb_server::Address;
use zklb_sidecar::agent::{RoleSpec, Sidecar};

use super::settings::{DrainDelay, HealthCheck, Registration, StreamMoves};
use crate::config::database::ObserverDatabase;
use crate::config::error::ConfigError;
use crate::config::role::{Role, Selector, flags_of};
use crate::config::shared::{AdminPort, Control, PidFilePath, ProcessConfig};
use crate::config::sidecar::{Port, ShareSession, SidecarConfig};
use crate::config::sources::Sources;
use crate::config::values::program_address;
use crate::config::zookeeper::{ServiceConfig, ZooKeeperConfig};

pub(crate) static OBSERVER: Role = Role {
    name: "observer",
    selector: Some(Selector { setting: "observe", limitation: "is off the data path" }),
    flags: LazyLock::new(flags_of::<ObserverConfig>),
};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Observing")]
pub(super) struct ObserverConfig {
    /// Register this local program, with the kernel's count of its connections; a lone port is on loopback
    #[arg(long, env = "ZKLB_OBSERVE", value_name = "HOST:PORT", value_parser = program_address)]
    observe: Address,

    #[command(flatten)]
    health: HealthCheck,

    #[command(flatten)]
    database: ObserverDatabase,

    #[command(flatten)]
    moves: StreamMoves,

    #[command(flatten)]
    delay: DrainDelay,

    #[command(flatten)]
    registration: Registration,

    #[command(flatten)]
    control: Control,

    #[command(flatten)]
    pid_file: PidFilePath,

    #[command(flatten)]
    admin: AdminPort,

    #[command(flatten)]
    service: ServiceConfig,
}

impl ObserverConfig {
    pub(super) fn read(sources: &Sources) -> Result<Self, ConfigError> {
        let mut config: Self = sources.fill()?;
        config.health.choose_method(sources)?;
        let has_protocol = config.moves.protocol().is_some();
        sources.refuse_if(!has_protocol, &["rebalance-streams"], "needs --protocol")?;
        config.moves.warn_of_unused(sources);
        ObserverDatabase::check(config.moves.protocol(), sources)?;
        // Consent in a variable, or at the top of a file, may have been meant for the forwarders of another service.
        if config.moves.rebalance_streams && !sources.is_explicit("rebalance-streams") {
            config.moves.rebalance_streams = false;
            warn!(
                "the observer of {} takes rebalance-streams only from its own flag or table",
                config.observe
            );
        }

        // A variable or a key at the top of a file is usually ignored where it does not apply. These two promise
        // safety, so they must not be ignored in silence.
        if sources.is_on("ha") {
            let problem = "--ha (or its variable) cannot be used with --observe, which cannot keep clients off a \
                           standby; use --forward";
            return Err(ConfigError::unusable("ha", problem));
        }
        if sources.is_on("allow") {
            warn!(
                "allow does not guard {}, since an observer is off the data path",
                config.observe
            );
        }
        Ok(config)
    }
}

impl SidecarConfig for ObserverConfig {
    fn role(&self) -> &'static Role {
        &OBSERVER
    }

    fn spec(&self, share: ShareSession<'_>) -> Result<RoleSpec, ConfigError> {
        let service = self.service.load()?;
        let name = service.name().to_owned();
        let server = self
            .registration
            .builder(share(service))
            .drain_delay(self.delay.drain_delay)
            .stream_protocol(self.moves.protocol())
            .rebalance_streams(self.moves.rebalance_streams);
        let program = self.observe.clone();
        let (database, reload_tls) = self.database.load(self.moves.protocol())?;
        let check = self.health.check().database(database);
        let mut spec = RoleSpec::new(name, Sidecar::Observer { check, server, program });
        spec.reload_tls = reload_tls;
        spec.agent_check = self.health.agent_check;
        Ok(spec)
    }

    fn process(&self) -> ProcessConfig {
        ProcessConfig {
            // An observer relays nothing.
            threads: Some(NonZeroUsize::MIN),
            control: self.control.clone(),
            pid_file: self.pid_file.clone(),
            admin: self.admin.clone(),
            ..ProcessConfig::default()
        }
    }

    fn zookeeper(&self) -> &ZooKeeperConfig {
        &self.service.zookeeper
    }

    fn ports(&self) -> Vec<Port> {
        self.health.agent_check.map(Port::from).into_iter().collect()
    }
}

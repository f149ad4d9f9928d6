use std::convert::identity;

use tracing::level_filters::LevelFilter;
use zklb_sidecar::agent::{AgentSettings, Sidecar};

use super::*;
use crate::process::log::Format;

const SAMPLE: &str = include_str!("../../../../../tests/samples/agent/1.toml");

fn read(text: &str) -> anyhow::Result<AgentConfig> {
    AgentConfig::new(File::parse(Path::new("/etc/agent.toml"), text)?)
}

fn roles(text: &str) -> anyhow::Result<Vec<RoleSpec>> {
    read(text)?.roles(&identity)
}

#[test]
fn version_1_is_read_whole() {
    let configuration = read(SAMPLE).unwrap();
    let AgentSettings { control, admin, threads, .. } = configuration.process.agent_settings();
    assert_eq!((control, admin), (Some("/etc/agent.sock".into()), "127.0.0.1:9090".parse().ok()));
    assert_eq!(threads, 2.try_into().ok());
    assert_eq!(
        (configuration.logging.log, configuration.logging.log_format),
        (LevelFilter::DEBUG, Format::Text)
    );

    let expected = [
        (
            "the listener on 127.0.0.1:7000 (redis)",
            &["proxy_protocol: true", "keepalive: None", "zk2"][..],
        ),
        ("the listener on 127.0.0.1:7001", &["Fixed", "10.0.0.2", "proxy_protocol: false"]),
        (
            "the forwarder on port 18080 (chat)",
            &[
                "WebSocket",
                "rebalance: true",
                "tolerance: 0.05",
                "max_connections: 10000",
                "weight: 2",
            ],
        ),
        ("the observer of 127.0.0.1:6379 (redis)", &["weight: 3", "rebalance: false"]),
    ];
    let roles = configuration.roles(&identity).unwrap();
    assert_eq!(roles.len(), expected.len());
    for (role, (name, parts)) in roles.iter().zip(expected) {
        let sidecar: &Sidecar = &role.sidecar;
        assert_eq!(role.name().to_string(), name);
        parts.iter().for_each(|part| {
            assert!(format!("{sidecar:?}").contains(part), "{part} in {sidecar:?}")
        });
    }
    // A check does not show its texts.
    let Some(Sidecar::Observer { check, .. }) = roles.last().map(|role| &role.sidecar) else {
        panic!("the last role is no observer");
    };
    assert_eq!(*check, check.clone().send("PING\r\n").expect("+PONG"));
}

#[test]
fn an_error_has_the_line_and_the_cause() {
    for (text, error) in [
        (
            "[[listener]]\nlisten = 1\nsrevice = 'a'",
            r#"3: unknown key "srevice"; the nearest is "service""#,
        ),
        (
            "drain_timeout = '1s'",
            r#"1: unknown key "drain_timeout"; the nearest is "drain-timeout""#,
        ),
        ("[[listener]]\nlisten = 1\nweight = 2", "3: weight is for a [[server]]"),
        (
            "\n[[listeners]]\nlisten = 1",
            r#"2: unknown table "listeners"; the nearest is [[listener]]"#,
        ),
        (
            "[[server]]\nforward = 1\n\nweight = 0",
            "4: invalid value for weight: write a whole number",
        ),
        (
            "weight = 0\n[[listener]]\nlisten = 1",
            "1: invalid value for weight: write a whole number",
        ),
        (
            "[[server]]\nforward = 1\nplain = 'perhaps'",
            "3: invalid value for plain: write true or false",
        ),
        ("[[server]]\nforward = 1\nzk = 'a'", "3: zk is for the whole agent"),
        ("[[server]]\nobserve = 1\nport = 2", "3: port cannot be used with observe"),
        ("[[server]]\nservice = 'a'", "1: a server needs forward or observe"),
        ("[[listener]]\nservice = 'a'", "1: a listener needs listen"),
        ("\nzk = 'a:x'\n[[listener]]\nlisten = 1", "2: in zk, "),
        (
            "[[server]]\nforward = 1\ntls-cert = 'none.pem'",
            r#"3: the certificate "/etc/none.pem" cannot be read"#,
        ),
        (
            "[[server]]\nforward = 1\n[[server]]\nforward = 2",
            "3: the forwarder on port 18080 (work) clashes",
        ),
        (
            "[[server]]\nforward = 127.0.0.1:1",
            "2: invalid float, expected nothing; put an address in quotes",
        ),
        (
            "admin = 1\n[[listener]]\nlisten = 1",
            "2: the listener on 127.0.0.1:1 (work) clashes with the admin",
        ),
        (
            "[[listener]]\nlisten = ':1'\n[[server]]\nforward = 2\nport = 1",
            "3: the forwarder on port 1 (work) clashes",
        ),
        (
            "agent-check = 1\n[[server]]\nobserve = 2\n[[server]]\nobserve = 3",
            "4: the observer of 127.0.0.1:3 (work) clashes",
        ),
        ("--weight = 2", r#"1: unknown key "--weight"; the nearest is "weight""#),
        ("timeout = '1s'\n[[listener]]\nlisten = 1", "1: timeout is for framed sessions"),
        ("[[listener]]\nlisten = 1\nservice = ['a', 'b']", "3: service takes one value"),
        (
            "cache-file = 'c'\n[[listener]]\nlisten = 1\n[[listener]]\nlisten = 2\nservice = 'b'",
            "4: the listener at line 2 has this cache-file",
        ),
        ("[[server]]\nforward = 1\nforward = 2", "3: duplicate key"),
        ("[listener.redis]\nlisten = 1", r#"1: "redis" is a table within a table"#),
        ("[[server]]\nforward = 1\nzone = 2026-01-01", r#"3: "zone" takes a string"#),
        (
            "[[server]]\nforward = 1\nprotocol = 'ftp'",
            "3: invalid value for protocol: write one of grpc, ",
        ),
        ("[[server]]\nforward = 1\ntls-cert = ''", "3: invalid value for tls-cert: it is empty"),
        ("tls-key = 'k'\n[[server]]\nforward = 1", "1: tls-key (or its variable) needs tls-cert"),
        (
            "tls-ca = 'a'\n[[listener]]\nlisten = 1\ntls-ca = 'b --ha'",
            r#"4: the CA file "/etc/b --ha""#,
        ),
        (
            "\nha = true\n[[server]]\nobserve = 1",
            "2: ha (or its variable) cannot be used with observe",
        ),
        (
            "[[server]]\nobserve = 1\nrebalance-streams = true",
            "3: rebalance-streams needs protocol",
        ),
        (
            "protocol = 'mqtt'\n[[listener]]\nlisten = 1\nrebalance-streams = true",
            "4: rebalance-streams needs protocol",
        ),
        ("zk = 'a'", "1: there is no [[listener]] and no [[server]]"),
    ] {
        let found = roles(text).err().unwrap().to_string();
        assert!(found.starts_with(&format!("/etc/agent.toml:{error}")), "{found}");
    }
}

#[test]
fn one_port_can_be_used_on_two_addresses() {
    let server = |ip| format!("[[server]]\nforward = 1\nbind = '{ip}'\n");
    assert_eq!(roles(&(server("127.0.0.1") + &server("127.0.0.2"))).unwrap().len(), 2);
}

#[test]
fn a_role_changes_only_with_the_keys_that_it_has() {
    let [before, after] = [SAMPLE, &SAMPLE.replace("weight = 2", "weight = 0x4 # raised")]
        .map(|it| roles(it).unwrap());
    let changes =
        before.iter().zip(&after).map(|(before, after)| before.fingerprint != after.fingerprint);
    assert_eq!(Vec::from_iter(changes), [false, false, true, false]);
}

#[test]
fn the_log_can_change_in_a_running_agent_and_the_ensemble_cannot() {
    let edited = SAMPLE.replace("debug", "warn").replace("zk1", "zk3").replace("admin = 9090", "");
    assert_eq!(
        read(&edited).unwrap().changes_that_need_an_upgrade(&read(SAMPLE).unwrap()),
        ["admin", "zk"]
    );
}

#[test]
fn a_protocol_at_the_top_reaches_every_server_and_no_listener() {
    let text = "protocol = 'mqtt'\nrebalance-streams = true\n[[server]]\nforward = 1\n[[server]]\nobserve = 2\n\
                [[listener]]\nlisten = 3\n[[listener]]\nlisten = 4\nprotocol = 'grpc'";
    let sidecars = roles(text).unwrap().into_iter().map(|role| format!("{:?}", role.sidecar));
    let protocols = sidecars.map(|it| ["Mqtt", "Grpc"].into_iter().find(|name| it.contains(name)));
    assert_eq!(Vec::from_iter(protocols), [Some("Mqtt"), Some("Mqtt"), None, Some("Grpc")]);
}

#[test]
fn a_switch_that_is_off_overrules_the_top_and_conflicts_with_nothing() {
    assert_eq!(roles("ha = true\n[[server]]\nobserve = 1\nha = 'no'").unwrap().len(), 1);
}

use std::time::Duration;

use zklb_balance::Trim;
use zklb_protocols::{Urgency, WorkUnit};

use super::*;
use crate::ShedWork;

fn decode(data: &str) -> Result<Record, RecordError> {
    Record::decode(data.as_bytes(), 1000)
}

#[test]
fn a_record_survives_its_bytes() {
    let record = Record {
        tls: true,
        connections: 3,
        revision: 9,
        max_connections: Some(1000),
        weight: NonZeroU32::new(2).unwrap(),
        ramp: 40,
        zone: Some("a".into()),
        state: State::Draining,
        last_resort: true,
        leaving: 2,
        finishing: 5,
        shed: Some(Shed {
            round: 7,
            count: None,
            of: 3,
            interval_us: 10,
            urgency: Urgency::Patient,
            work: Some(ShedWork::new(
                Trim { part: 0.1, largest: 0.3, least_age: Duration::from_secs(3) },
                2.5,
            )),
        }),
        program: "localhost:9000".parse().ok(),
        traffic: Some(2048),
        work: Some(WorkFigure { unit: WorkUnit::Busy, rate: Some(2.5.into()), surplus: -2 }),
        admin: "[fd00::5]:9090".parse().ok(),
        ..Record::new("[fd00::5]:18080".parse().unwrap(), Protocol::Framed)
    };
    assert_eq!(Record::decode(&record.encode("work", "id", 1), 1000).unwrap(), record);
}

#[test]
fn a_request_to_shed_that_is_not_understood_leaves_the_rest_of_the_record() {
    let shed = r#"{"round": 1, "count": 2, "of": 9, "interval_us": 10, "urgency": "later"}"#;
    let data =
        format!(r#"{{"address": "db", "port": 1, "zklb": {{"connections": 9, "shed": {shed}}}}}"#);
    let record = decode(&data).unwrap();
    assert_eq!((record.connections, record.shed), (9, None));
    assert_eq!(decode(&data.replace("later", "prompt")).unwrap().shed.unwrap().count, Some(2));
}

#[test]
fn other_registries_records_and_bare_addresses_are_plain_servers() {
    let plain = Record::new("db:5432".parse().unwrap(), Protocol::Tcp);
    for data in [
        "db:5432",
        "\u{feff}db:5432\r\n",
        r#" {"name": "x", "address": "db", "port": 5432, "payload": "any", "later": [1]}"#,
        r#"{"address": "db", "port": 5432, "payload": {"metadata": {"instance_status": "UP"}}}"#,
        r#"{"address": "db", "port": 5432, "payload": {"metadata": {"instance_status": " "}}}"#,
        r#"{"address": "db", "port": 5432, "sslPort": 5433}"#,
        r#"{"host": "db", "port": "5432", "name": "db-1"}"#,
        r#"{"host": "db", "port": 5432, "weight": 1.0}"#,
        r#"{"host": "db", "port": 5432, "endpoints": [], "rack": ""}"#,
        r#"{"version": 1, "host": "db", "port": 5432, "jmx_port": -1}"#,
        r#"{"host": "db", "port": 5432, "endpoints": ["SSL://db:1", "PLAINTEXT://db:5432"]}"#,
        r#"{"host": null, "port": -1, "endpoints": ["INNER://:1", "SASL_SSL://db:5432"]}"#,
    ] {
        assert_eq!(decode(data).unwrap(), plain, "{data}");
    }
}

#[test]
fn every_way_of_saying_out_of_service_is_honoured() {
    for field in [
        r#""enabled": false"#,
        r#""payload": {"metadata": {"instance_status": "OUT_OF_SERVICE"}}"#,
        r#""zklb": {"state": "of a later release"}"#,
    ] {
        let record = decode(&format!(r#"{{"address": "db", "port": 1, {field}}}"#));
        assert_eq!(record.unwrap().state, State::Draining, "{field}");
    }
}

#[test]
fn nonsense_is_an_error_that_is_safe_to_log() {
    let ours = |fields| format!(r#"{{"address": "db", "port": 1, "zklb": {{{fields}}}}}"#);
    for data in [
        " ".into(),
        "{".into(),
        "\x1b[2J\n".into(),
        "0.0.0.0:1".into(),
        format!("db:1{}", " ".repeat(1000)),
        r#"{"address": "db", "port": 0}"#.into(),
        r#"{"address": "db", "port": "\u001b"}"#.into(),
        r#"{"address": "db", "port": null, "sslPort": null}"#.into(),
        r#"{"serviceEndpoint": {"host": "db", "port": 0}, "status": "ALIVE"}"#.into(),
        r#"{"serviceEndpoint": {"host": "\u001b", "port": 1}}"#.into(),
        r#"{"host": null, "port": -1, "endpoints": [7, "\u001b://"]}"#.into(),
        r#"{"host": "db", "port": 65537}"#.into(),
        r#"{"host": "db", "port": 1, "weight": 4294967297}"#.into(),
        r#"{"host": "0.0.0.0", "port": 1}"#.into(),
        ours(r#""connections": -1"#),
        ours(r#""connections": 1.5"#),
        ours(r#""connections": 1e99"#),
        ours(r#""connections": 4294967295"#),
        ours(r#""revision": 18446744073709551615"#),
        ours(r#""loopback": {"host": "\u001b", "id": ""}"#),
        ours(r#""weight": 0"#),
        ours(r#""weight": 65536"#),
    ] {
        assert!(!decode(&data).unwrap_err().to_string().contains(char::is_control), "{data}");
    }
}

#[test]
fn a_record_of_spring_is_dialled_at_its_port_for_tls_as_springs_own_clients_do() {
    let payload =
        r#"{"@class": "org.springframework.cloud.zookeeper.discovery.ZookeeperInstance"}"#;
    let record = |ssl_port| {
        let text = format!(
            r#"{{"address": "db", "port": 80, "sslPort": {ssl_port}, "payload": {payload}}}"#
        );
        let record = Record::decode(text.as_bytes(), 1000).unwrap();
        (record.address.port(), record.tls)
    };
    assert_eq!(["443", "null"].map(record), [(443, true), (80, false)]);
}

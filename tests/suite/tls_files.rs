//! PEM files as people have them.

use std::fs;

use zklb_client::{Client, ClientTls};
use zklb_server::{Request, Server, ServerTls};
use zklb_testkit::{Pki, Process, TestServer, WorkServer, binary, eventually};

async fn serves(pki: &Pki, certificate: &str, key: &str) {
    let server = ServerTls::builder(pki.path(certificate), pki.path(key)).load();
    let server = Server::builder().tls(server.unwrap_or_else(|error| panic!("{error}")));
    let echo = |request: Request| async { Ok(request.into_payload()) };
    let address = TestServer::with(server, move |_| echo).await.address;
    let client = ClientTls::builder(pki.path("ca.crt")).load().unwrap();
    let session = Client::builder(vec![address]).tls(client).build().connect().await;
    assert_eq!(session.unwrap().call("hello").await.unwrap(), "hello", "{certificate}");
}

#[tokio::test]
async fn every_kind_of_key_works_in_each_of_its_encodings() {
    let pki = Pki::default();
    for (name, key) in
        [("rsa", "rsa:2048"), ("ed", "ed25519"), ("p384", "ec -pkeyopt ec_paramgen_curve:P-384")]
    {
        pki.issue_with(name, &format!("-nodes -newkey {key}"), "-days 1");
        serves(&pki, &format!("{name}.crt"), &format!("{name}.key")).await;
    }
    // PKCS #1 and SEC 1, which are what cert-manager writes by default.
    for name in ["rsa", "server"] {
        pki.openssl(&format!("pkey -traditional -in {name}.key -out old.key"));
        serves(&pki, &format!("{name}.crt"), "old.key").await;
    }
    pki.openssl("ecparam -name prime256v1 -out parameters");
    fs::write(pki.path("old.key"), pki.read("parameters") + &pki.read("old.key")).unwrap();
    serves(&pki, "server.crt", "old.key").await;
}

#[tokio::test]
async fn a_chain_and_its_key_work_in_one_file_however_that_was_saved() {
    let pki = Pki::default();
    pki.issue_with("middle", "-nodes -newkey ed25519", "-days 1 -extensions authority");
    pki.issue_with(
        "leaf",
        "-nodes -newkey ed25519",
        "-days 1 -cert middle.crt -keyfile middle.key",
    );
    let parts = ["leaf.key", "leaf.crt", "middle.crt"].map(|file| pki.read(file));
    for text in [
        parts.concat(),
        parts.each_ref().map(|part| part.trim_end()).concat(),
        parts.concat().replace("CERTIFICATE", "TRUSTED CERTIFICATE"),
        parts.each_ref().map(|part| format!("\u{feff}{}", part.replace('\n', "\r\n"))).concat(),
        format!("  {}", parts.concat().replace('\n', " \n  ").trim_end()),
    ] {
        fs::write(pki.path("all.pem"), text).unwrap();
        serves(&pki, "all.pem", "all.pem").await;
    }
}

#[tokio::test]
async fn a_ca_with_openssls_trust_settings_is_trusted_for_what_they_allow() {
    let pki = Pki::default();
    let other = Pki::default();
    let echo = |request: Request| async { Ok(request.into_payload()) };
    let call = async |(client, server): (ClientTls, ServerTls)| {
        let serving = TestServer::with(Server::builder().tls(server), move |_| echo).await;
        let client = Client::builder(vec![serving.address.clone()]).tls(client).build();
        let refused = eventually("a refusal", async || {
            client.last_connect_error().is_some_and(|cause| cause.to_string().contains("CA"))
        });
        tokio::select! {
            session = client.connect() => session.unwrap().call("hello").await.is_ok(),
            () = refused => false,
        }
    };
    let (client, server) = pki.sides();
    for (settings, of_servers, of_clients) in [
        ("-trustout", true, true),
        ("-setalias ours", true, true),
        ("-addtrust anyExtendedKeyUsage", true, true),
        ("-addtrust serverAuth -setalias ours", true, false),
        ("-addtrust emailProtection -addtrust clientAuth", false, true),
        ("-addreject serverAuth", false, true),
        ("-addtrust clientAuth -addreject anyExtendedKeyUsage", false, false),
    ] {
        pki.openssl(&format!("x509 -in ca.crt {settings} -out marked"));
        fs::write(pki.path("bundle"), other.read("ca.crt") + &pki.read("marked")).unwrap();
        let file = |name| pki.path(name);
        let wary_client =
            ClientTls::builder(file("bundle")).identity(file("client.crt"), file("client.key"));
        let wary_server =
            ServerTls::builder(file("server.crt"), file("server.key")).client_ca(file("bundle"));
        let found = (
            call((wary_client.load().unwrap(), server.clone())).await,
            call((client.clone(), wary_server.load().unwrap())).await,
        );
        assert_eq!(found, (of_servers, of_clients), "{settings}");
    }
}

#[tokio::test]
async fn every_section_that_is_not_used_gets_a_warning_with_its_file_and_line() {
    let pki = Pki::default();
    pki.openssl("x509 -in ca.crt -addreject clientAuth -out rejected");
    pki.openssl("crl2pkcs7 -nocrl -certfile ca.crt -out pkcs7");
    pki.openssl("ca -config config -gencrl -out list");
    let garbled = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let other = Pki::default();
    for (file, extra, why) in [
        ("ca.crt", garbled.into(), "cannot be parsed"),
        ("ca.crt", pki.read("pkcs7"), "neither a certificate nor a revocation list"),
        ("ca.crt", pki.read("ca.key"), "neither a certificate nor a revocation list"),
        ("ca.crt", pki.read("ca.crt").replace("-----BEGIN", "----BEGIN"), "no BEGIN line"),
        ("ca.crt", pki.read("rejected") + &other.read("ca.crt"), "trust settings"),
        ("server.crt", garbled.into(), "cannot be parsed"),
        ("server.crt", pki.read("list"), "is not a certificate"),
        ("server.key", pki.read("client.key"), "not the first private key"),
        ("server.key", pki.read("ca.crt"), "not the first private key"),
    ] {
        let sound = pki.read(file);
        fs::write(pki.path(file), format!("{sound}{extra}")).unwrap();
        let server = WorkServer::unregistered(&pki.mutual("server")).await;
        let start = sound.lines().count() + 1;
        let line = if why == "no BEGIN line" { start + extra.lines().count() - 1 } else { start };
        let said = server.stderr();
        let place = format!("{file}\", at line {line},");
        assert!(said.lines().any(|it| it.contains(&place) && it.contains(why)), "{why}: {said}");
        fs::write(pki.path(file), sound).unwrap();
    }

    pki.openssl("ecparam -name prime256v1 -out parameters");
    let all = ["parameters", "server.key", "server.crt", "ca.crt"].map(|file| pki.read(file));
    fs::write(pki.path("all.pem"), all.concat()).unwrap();
    let flags = format!("--tls-cert {} {}", pki.path("all.pem").display(), pki.trust("tls"));
    assert!(!WorkServer::unregistered(&flags).await.stderr().contains("at line"));
}

#[tokio::test]
async fn a_file_that_cannot_work_stops_the_command_with_its_name_and_its_fault() {
    let pki = Pki::default();
    pki.issue_expired("old");
    pki.issue_with(
        "caller",
        "-nodes -newkey ed25519 -addext extendedKeyUsage=clientAuth",
        "-days 1",
    );
    pki.issue_with("weak", "-nodes -newkey rsa:1024", "-days 1");
    pki.openssl("pkey -in server.key -aes256 -passout pass:abcd -out locked.key");
    pki.openssl("x509 -in server.crt -outform der -out server.der");
    fs::write(pki.path("cut.key"), &pki.read("server.key")[..100]).unwrap();
    let der = fs::read(pki.path("server.der")).unwrap();
    fs::write(pki.path("mixed.crt"), [pki.read("ca.crt").as_bytes(), &der].concat()).unwrap();
    pki.issue("lost");
    pki.revoke("lost");
    pki.revoke("caller");
    fs::rename(pki.path("ca.crt"), pki.path("lists.crt")).unwrap();
    pki.openssl("x509 -in lists.crt -out ca.crt");
    pki.openssl("x509 -in ca.crt -addreject serverAuth -out rejected.crt");
    fs::write(
        pki.path("cut.crt"),
        format!("{}\n{}", &pki.read("ca.crt")[..92], pki.read("ca.crt")),
    )
    .unwrap();
    let secret = &pki.read("server.key");

    for (command, flags, fault) in [
        (
            "work-server",
            "--tls-cert gone.crt --tls-key server.key",
            r#"certificate "gone.crt" cannot be read"#,
        ),
        (
            "work-server",
            "--tls-cert old.crt --tls-key old.key",
            r#""old.crt" expired at 2021-01-01T00:00:00Z"#,
        ),
        (
            "work-server",
            "--tls-cert server.crt --tls-key client.key",
            r#""client.key" does not belong to"#,
        ),
        ("work-server", "--tls-cert server.crt", r#""server.crt" holds no private key"#),
        (
            "work-server",
            "--tls-cert server.key --tls-key server.crt",
            r#""server.key" holds no certificate"#,
        ),
        ("work-server", "--tls-cert server.crt --tls-key locked.key", "has a passphrase"),
        ("work-server", "--tls-cert server.crt --tls-key cut.key", "damaged or cut short"),
        ("work-server", "--tls-cert server.der --tls-key server.key", "is not PEM"),
        ("work-server", "--tls-cert /dev/zero", "is too large"),
        ("work-server", "--tls-cert weak.crt --tls-key weak.key", "2048 bits or more"),
        ("work-server", "--tls-cert ca.crt --tls-key ca.key", "CA:FALSE"),
        ("work-server", "--tls-cert caller.crt --tls-key caller.key", "lacks serverAuth"),
        ("work-server", "--tls-cert server.crt --tls-key=SECRET", "must be the name of a file"),
        ("work-server", "--tls-ca ca.crt", "needs --tls-cert"),
        ("work-server", "--observe 1 --tls-cert server.crt", "cannot be used with --observe"),
        ("client-runner", "--tls-cert client.crt --tls-key client.key", "needs --tls-ca"),
        ("client-runner", "--tls-server-name work.test", "needs --tls-ca"),
        (
            "client-runner",
            "--tls-ca ca.crt --tls-server-name *",
            "a name that a certificate can have",
        ),
        ("client-runner", "--tls-ca server.key", r#"CA file "server.key" holds no certificate"#),
        ("client-runner", "--tls-ca rejected.crt", "trust settings"),
        ("client-runner", "--tls-ca cut.crt", "damaged or cut short"),
        ("client-runner", "--tls-ca mixed.crt", "is not PEM text throughout"),
        ("work-server", "--tls-cert server.crt --tls-key SECRET", "give the name of a PEM file"),
        ("client-runner", "--tls-ca lists.crt", "has two revocation lists of one CA"),
        ("zklb", "status --zk-tls-key client.key", "needs --zk-tls-cert"),
        (
            "zklb",
            "lock /a --zk-tls-ca ca.crt --zk-tls-cert old.crt --zk-tls-key old.key true",
            "expired at",
        ),
    ] {
        let flags = flags.split(' ').map(|word| word.replace("SECRET", secret));
        let mut process = Process::spawn(binary(command).args(flags).current_dir(pki.path("")));
        assert!(!process.exit().await.success());
        let said = process.stderr();
        assert!(said.contains(fault) && said.lines().count() == 1, "{fault}: {said}");
        assert!(!said.contains(secret.lines().nth(1).unwrap()), "{said}");
    }
}

//! Credentials, ACLs and TLS, against a ZooKeeper that is set up for each.

use std::fs;
use std::time::Duration;

use futures_util::future::join_all;
use tempfile::NamedTempFile;
use zklb_localzk::{Ensemble, free_port};
use zklb_lock::{Config, Credentials, Locks};
use zklb_testkit::{Cluster, Pki, Process, Signal, binary, eventually};
use zklb_zk::{Acl, Client, CreateMode, Error, Permission};
use zookeeper_client as stock;

const PASSWORD: &str = "s3cret: pass word";

/// The flags to sign in as `app`, and the file that they name.
fn signing_in(scheme: &str, password: &str) -> (String, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, format!("\u{feff}{password}\r\n")).unwrap();
    (format!("--zk-user app --zk-auth {scheme} --zk-password-file {}", file.path().display()), file)
}

async fn with_sasl(settings: &str) -> (Cluster, NamedTempFile) {
    let jaas = NamedTempFile::new().unwrap();
    let module = "org.apache.zookeeper.server.auth.DigestLoginModule";
    fs::write(&jaas, format!("Server {{ {module} required user_app=\"{PASSWORD}\"; }};")).unwrap();
    let settings = format!(
        "authProvider.1=org.apache.zookeeper.server.auth.SASLAuthenticationProvider\n{settings}"
    );
    let option = format!("-Djava.security.auth.login.config={}", jaas.path().display());
    (Cluster::on(Ensemble::start_with(1, &settings, &[&option]).await.unwrap()), jaas)
}

/// A ZooKeeper with TLS. The binaries get its secure port, and the test's own client keeps the plain one.
async fn with_tls(pki: &Pki) -> Cluster {
    fs::write(pki.path("store.pem"), pki.read("server.key") + &pki.read("server.crt")).unwrap();
    let port = free_port().unwrap();
    let settings = format!(
        "secureClientPort={port}\nsecureClientPortAddress=127.0.0.1\n\
         serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory\n\
         ssl.keyStore.location={}\nssl.trustStore.location={}\nssl.trustStore.type=PEM\n",
        pki.path("store.pem").display(),
        pki.path("ca.crt").display(),
    );
    let mut cluster = Cluster::on(Ensemble::start_with(1, &settings, &[]).await.unwrap());
    cluster.zk = format!("127.0.0.1:{port}");
    cluster.session_timeout = "3s";
    cluster
}

/// Tries to add to, change, take over and delete each znode from `roots` down. Returns how many there are.
async fn all_resist(stranger: &Client, roots: &[&str]) -> usize {
    let mut left = Vec::from_iter(roots.iter().map(|root| root.to_string()));
    let mut count = 0;
    while let Some(path) = left.pop() {
        count += 1;
        assert_eq!(
            stranger.create(&format!("{path}/x"), b"", CreateMode::Persistent).await.err(),
            Some(Error::NoAuth),
            "{path}"
        );
        assert_eq!(
            stranger.set_data(&path, b"{}", None).await.err(),
            Some(Error::NoAuth),
            "{path}"
        );
        assert_eq!(
            stranger.set_acl(&path, &[Acl::anyone(Permission::ALL)]).await.err(),
            Some(Error::NoAuth),
            "{path}"
        );
        assert!(
            matches!(stranger.delete(&path, None).await, Err(Error::NoAuth | Error::NotEmpty)),
            "{path}"
        );
        left.extend(
            stranger
                .list_children(&path)
                .await
                .unwrap()
                .iter()
                .map(|child| format!("{path}/{child}")),
        );
    }
    count
}

/// Has every kind of znode made, and tries all that a stranger might.
async fn nobody_else_changes_anything(
    cluster: &mut Cluster,
    scheme: &str,
    credentials: Credentials,
) {
    let (ours, _file) = signing_in(scheme, PASSWORD);
    let server = cluster.server(&ours).await;
    let stranger = cluster.observer().await;
    assert_eq!(all_resist(&stranger, &["/services", "/zklb"]).await, 5);

    let _others = (cluster.server(&format!("{ours} --ha")).await, cluster.listener(&ours).await);
    cluster.zklb(&format!("config set heartbeat 1s {ours}")).await.unwrap();
    cluster.zklb(&format!("drain {} --keep --force {ours}", server.address())).await.unwrap();
    let locks = Locks::open(Config::new(cluster.zk.parse().unwrap()).credentials(credentials));
    let guard = locks.mutex("/locks/job").unwrap().lock().await.unwrap();
    let _permit = locks.semaphore("/locks/pool", 2).unwrap().acquire().await.unwrap();
    guard.write("/locks/result", b"1").await.unwrap();
    cluster.has_children(&format!("/zklb/{}/listeners", cluster.name), 1).await;
    assert!(all_resist(&stranger, &["/services", "/zklb", "/locks"]).await >= 20);
    assert!(guard.is_held() && !format!("{locks:?}").contains("s3cret"));

    for order in [
        "config set heartbeat 9s",
        &format!("undrain {}", server.address()),
        "lock /locks/job true",
    ] {
        let said = cluster.zklb(order).await.unwrap_err();
        assert!(said.contains("permission is denied, and no user and password are set"), "{said}");
    }
    // Reading takes no credentials, and signing in is repeated on every connection.
    let runner = cluster.runner(2, "");
    runner.landed().await;
    cluster.ensemble.nodes_mut()[0].kill();
    cluster.ensemble.revive().await.unwrap();
    cluster.zklb(&format!("undrain {} {ours}", server.address())).await.unwrap();
    eventually("the server's record", async || {
        cluster.records().await.iter().all(|(record, _)| record["enabled"] == true)
    })
    .await;
    assert!(!server.stderr().contains("anyone may change"));
}

#[tokio::test]
async fn with_a_digest_password_nobody_else_changes_anything_and_a_wrong_one_is_named() {
    let mut cluster = Cluster::start(1).await;
    nobody_else_changes_anything(
        &mut cluster,
        "digest",
        Credentials::digest("app", PASSWORD).unwrap(),
    )
    .await;

    let (wrong, _file) = signing_in("digest", "guess");
    for order in
        [format!("config set heartbeat 9s {wrong}"), format!("lock /locks/job {wrong} true")]
    {
        let said = cluster.zklb(&order).await.unwrap_err();
        assert!(
            said.lines().last().unwrap().contains(r#"the password of "app" is wrong"#),
            "{said}"
        );
    }
    let server = cluster.server_on(free_port().unwrap(), &wrong).await;
    server.logs(r#"permission is denied: the password of "app" is wrong"#).await;
    cluster.runner(1, &wrong).logs(r#"the password of "app" is wrong"#).await;
}

/// ZooKeeper decodes a digest password in its JVM's charset, which with no `LANG` is ASCII up to Java 17.
async fn with_charset(charset: &str) -> Cluster {
    let option = format!("-Dfile.encoding={charset}");
    Cluster::on(Ensemble::start_with(1, "", &[&option]).await.unwrap())
}

async fn lock_as(cluster: &Cluster, user: &str, password: &str, path: &str) -> Result<(), String> {
    let credentials = Credentials::digest(user, password).unwrap();
    let locks = Locks::open(Config::new(cluster.zk.parse().unwrap()).credentials(credentials));
    locks.mutex(path).unwrap().lock().await.map(drop).map_err(|error| error.to_string())
}

#[tokio::test]
async fn every_letter_of_a_digest_password_counts_on_a_jvm_that_reads_only_ascii() {
    let cluster = with_charset("US-ASCII").await;
    for (user, password, path) in [("app", "wörd", "/a/job"), ("jörg", "word", "/b/job")] {
        lock_as(&cluster, user, password, path).await.unwrap();
    }
    let said = lock_as(&cluster, "app", "wärd", "/a/job").await.unwrap_err();
    assert!(said.contains("is wrong") && said.contains("-Dfile.encoding=UTF-8"), "{said}");
}

#[tokio::test]
async fn a_digest_password_beyond_ascii_shares_folders_with_clients_that_send_it_as_it_is() {
    let cluster = with_charset("UTF-8").await;
    let theirs = stock::Client::connector().with_auth("digest", "app:wörd".as_bytes());
    let theirs = theirs.connect(&cluster.zk).await.unwrap();
    let private = stock::CreateMode::Persistent.with_acls(stock::Acls::creator_all());
    theirs.create("/theirs", b"", &private).await.unwrap();
    for path in ["/theirs/job", "/ours/job"] {
        lock_as(&cluster, "app", "wörd", path).await.unwrap();
    }
    theirs.create("/ours/more", b"", &private).await.unwrap();
}

#[tokio::test]
async fn with_sasl_nobody_else_changes_anything() {
    let (mut cluster, _jaas) = with_sasl("").await;
    nobody_else_changes_anything(&mut cluster, "sasl", Credentials::sasl("app", PASSWORD).unwrap())
        .await;
}

#[tokio::test]
async fn an_ensemble_that_requires_sasl_has_a_wrong_or_missing_password_named() {
    let (mut cluster, _jaas) = with_sasl("sessionRequireClientSASLAuth=true").await;
    cluster.session_timeout = "3s";
    let (right, _one) = signing_in("sasl", PASSWORD);
    let (wrong, _other) = signing_in("sasl", "guess");
    cluster.zklb(&format!("lock /locks/job {right} true")).await.unwrap();
    let cases = [
        (format!("status {wrong}"), r#"the password of "app" is wrong"#),
        (format!("lock /locks/job {wrong} true"), r#"the password of "app" is wrong"#),
        ("status".into(), "it requires a user and a password"),
    ];
    for (said, (_, cause)) in
        join_all(cases.iter().map(|(order, _)| cluster.zklb(order))).await.into_iter().zip(&cases)
    {
        let said = said.unwrap_err();
        assert!(said.lines().last().unwrap().contains(cause), "{said}");
    }
}

#[tokio::test]
async fn tls_to_the_ensemble_works_names_each_fault_and_takes_renewed_files() {
    let pki = Pki::default();
    let other = Pki::default();
    let mut cluster = with_tls(&pki).await;
    let trust = pki.trust("zk-tls");
    let identity = pki.identity("zk-tls", "client");
    let server = cluster.server(&format!("{trust} {identity}")).await;
    pki.openssl("x509 -in ca.crt -addtrust serverAuth -out trusted.crt");
    let trusted = trust.replace("ca.crt", "trusted.crt");
    cluster.zklb(&format!("status {trusted} {identity}")).await.unwrap();
    pki.openssl("x509 -in ca.crt -addreject serverAuth -out rejected.crt");
    fs::write(pki.path("rejected.crt"), pki.read("rejected.crt") + &other.read("ca.crt")).unwrap();

    let cases = [
        (String::new(), "takes only TLS"),
        (trust.clone(), "it requires a client certificate"),
        (format!("{trust} {}", other.identity("zk-tls", "client")), "our certificate"),
        (
            format!("{} {identity}", other.trust("zk-tls")),
            "its certificate is not from a CA that we trust",
        ),
        (
            format!("{} {identity}", trust.replace("ca.crt", "rejected.crt")),
            "its certificate is not from a CA that we trust",
        ),
        (
            format!("{trust} {identity} --zk {}", cluster.zk.replace("127.0.0.1", "localhost")),
            "is not for localhost",
        ),
        (
            format!("{trust} {identity} --zk {}", cluster.ensemble.connect_string()),
            "no TLS on this port",
        ),
    ];
    for (flags, cause) in &cases {
        Process::spawn(&mut cluster.command("zklb", &format!("status --watch {flags}")))
            .logs(cause)
            .await;
    }

    cluster.ensemble.nodes_mut()[0].kill();
    for file in ["ca.crt", "client.crt", "client.key"] {
        fs::copy(other.path(file), pki.path(file)).unwrap();
    }
    fs::write(pki.path("store.pem"), other.read("server.key") + &other.read("server.crt")).unwrap();
    server.signal(Signal::HUP);
    cluster.ensemble.revive().await.unwrap();
    let runner = cluster.runner(3, &format!("{trust} {identity}"));
    runner.landed().await;
    cluster.settles(&[server], 3).await;
}

/// Left to itself, the ZooKeeper client spins when connecting fails at once. `resources` tests that without TLS, where
/// zklb prevents it in another way.
#[tokio::test]
async fn an_outage_under_tls_is_idle_even_when_connecting_fails_at_once() {
    let pki = Pki::default();
    let mut cluster = with_tls(&pki).await;
    cluster.session_timeout = "2s";
    let server = cluster
        .server(&format!("{} {}", pki.trust("zk-tls"), pki.identity("zk-tls", "client")))
        .await;
    zklb_testkit::procfs::limit_descriptors(&server, Some(3));
    cluster.ensemble.nodes_mut()[0].kill();
    server.logs("waiting for ZooKeeper").await;
    crate::resources::stay_idle(&[&server], Duration::from_secs(2)).await;
}

#[tokio::test]
async fn znodes_from_before_the_credentials_are_warned_of_until_they_are_protected() {
    let cluster = Cluster::start(1).await;
    let (ours, _file) = signing_in("digest", PASSWORD);
    cluster.server("").await.signal(Signal::TERM);
    for order in ["config set heartbeat 1s", "lock /locks/job true"] {
        cluster.zklb(order).await.unwrap();
    }
    let server = cluster.server(&ours).await;
    server.logs(&format!("anyone may change {} in ZooKeeper", cluster.folder())).await;
    let mut lock =
        Process::spawn(&mut cluster.command("zklb", &format!("lock /locks/job {ours} true")));
    assert!(lock.exit().await.success() && lock.stderr().contains("anyone may change /locks"));

    assert!(cluster.zklb("protect").await.unwrap_err().contains("give --zk-user"));
    let said = cluster.zklb(&format!("protect {ours}")).await.unwrap();
    assert!(
        said.starts_with("protected /services (1 znode)\n") && said.lines().count() == 4,
        "{said}"
    );
    cluster.zklb(&format!("protect /locks {ours}")).await.unwrap();
    assert!(all_resist(&cluster.observer().await, &["/services", "/zklb", "/locks"]).await >= 7);
    assert!(!cluster.server(&ours).await.stderr().contains("anyone may change"));

    cluster.zklb(&format!("protect --zk-acl none {ours}")).await.unwrap();
    assert!(cluster.zklb("status").await.is_err());
    cluster.zklb(&format!("status {ours}")).await.unwrap();
}

#[tokio::test]
async fn a_digest_password_is_changed_by_granting_the_new_one_first() {
    let cluster = Cluster::start(1).await;
    let pki = Pki::default();
    let (old, _one) = signing_in("digest", PASSWORD);
    let (new, _other) = signing_in("digest", "new");
    cluster.zklb(&format!("config set heartbeat 1s {old}")).await.unwrap();
    fs::write(pki.path("id"), "app:new").unwrap();
    pki.openssl("sha1 -binary -out hash id");
    pki.openssl("base64 -in hash -out text");
    let grant = format!("--zk-acl digest:app:{}:cdrwa,world:anyone:r", pki.read("text").trim());
    cluster.zklb(&format!("protect /services /zklb {old} {grant}")).await.unwrap();

    let server = cluster.server(&new).await;
    cluster.zklb(&format!("protect /services /zklb {new}")).await.unwrap();
    assert!(cluster.zklb(&format!("config set heartbeat 2s {old}")).await.is_err());
    cluster.zklb(&format!("config set heartbeat 2s {new} --service another")).await.unwrap();
    assert!(!server.stderr().contains("WARN"), "{}", server.stderr());
}

#[tokio::test]
async fn an_acl_that_nobody_could_mend_is_refused_and_a_strangers_folder_is_named() {
    let cluster = Cluster::start(1).await;
    let (ours, _file) = signing_in("digest", PASSWORD);
    let said = cluster.zklb("config set heartbeat 1s --zk-acl world:anyone:r").await.unwrap_err();
    assert!(said.contains(r#"gives nobody the right "a""#), "{said}");
    assert_eq!(cluster.children("/").await, ["zookeeper"]);

    let theirs = ours.replace("--zk-user app", "--zk-user other");
    cluster.zklb(&format!("config set heartbeat 1s {theirs}")).await.unwrap();
    cluster.server(&ours).await.logs(r#""digest:other" may change /zklb/"#).await;
}

#[tokio::test]
async fn a_password_appears_in_no_log_and_no_help() {
    let (cluster, _jaas) = with_sasl("").await;
    let mut said = String::new();
    for scheme in ["digest", "sasl"] {
        let mut server = cluster.command("work-server", "--port 0 --log debug --zk-user app");
        server.args(["--zk-auth", scheme, "--zk", &format!("{}/{scheme}", cluster.zk)]);
        let server = Process::spawn(server.env("ZKLB_ZK_PASSWORD", PASSWORD));
        server.logs("registered as").await;
        said += &server.stderr();
    }
    for (command, flags) in [
        ("work-server", "--help"),
        ("client-runner", "--help"),
        ("zklb", "lock --help"),
        ("zklb", "status"),
    ] {
        let mut command = binary(command);
        // The password also goes into variables where it does not belong.
        for variable in
            ["ZK", "ZK_PASSWORD", "ZK_PASSWORD_FILE", "ZK_USER", "TLS_KEY", "ZK_TLS_KEY"]
        {
            command.env(format!("ZKLB_{variable}"), format!("app:{PASSWORD}@127.0.0.1:1"));
        }
        let mut process = Process::spawn(command.args(flags.split(' ')));
        process.exit().await;
        said.extend([process.stdout(), process.stderr()]);
    }
    assert!(said.contains("ZKLB_ZK_PASSWORD") && !said.contains("s3cret"), "{said}");
}

#[tokio::test]
async fn a_password_typed_into_another_flag_is_not_in_the_error() {
    for flags in [
        "--zk app:s3cret",
        "--zk app:s3cret/more@127.0.0.1:1",
        "--zk app:p@s3cret",
        "--zk 127.0.0.1:1?password=s3cret",
        "--zk 127.0.0.1:1;password=s3cret",
        "--zk 127.0.0.1:1/a,app:s3cret",
        "--zk 127.0.0.1:1 --zk-acl s3cret",
        "--zk 127.0.0.1:1 --zk-acl digest:app:s3cret:cdrwa",
        "--zk 127.0.0.1:1 --zk-acl sasl:app:s3cret:cdrwa",
        "--zk 127.0.0.1:1 --zk-auth digest:app:s3cret",
    ] {
        let mut status = Process::spawn(binary("zklb").arg("status").args(flags.split(' ')));
        assert_eq!(status.exit().await.code(), Some(2), "{flags}");
        assert!(!status.stderr().contains("s3cret"), "{}", status.stderr());
    }
}

#[tokio::test]
async fn a_digest_password_goes_to_a_remote_ensemble_in_the_clear_only_by_consent() {
    /// To zklb this is a name like any remote host's. The resolver reads it as 127.0.0.1, and asks nobody.
    const FAR: &str = "0x7f000001";
    let (mut cluster, _jaas) = with_sasl("").await;
    let local = cluster.zk.clone();
    cluster.zk = local.replace("127.0.0.1", FAR);
    let (digest, _digest_file) = signing_in("digest", PASSWORD);
    let (sasl, _sasl_file) = signing_in("sasl", PASSWORD);

    let said = cluster.zklb(&format!("lock /a/job {digest} true")).await.unwrap_err();
    assert!(said.contains("--zk-allow-cleartext-password"), "{said}");
    let config = Config::new(cluster.zk.parse().unwrap())
        .session_timeout(Duration::from_millis(300))
        .credentials(Credentials::digest("app", PASSWORD).unwrap());
    let said = Locks::open(config).mutex("/a/job").unwrap().lock().await.unwrap_err().to_string();
    assert!(said.contains("allow_cleartext_password"), "{said}");
    assert_eq!(cluster.children("/").await, ["zookeeper"]);

    cluster
        .zklb(&format!("lock /a/job {digest} --zk-allow-cleartext-password true"))
        .await
        .unwrap();
    cluster.zklb(&format!("lock /a/job {digest} --zk {local} true")).await.unwrap();
    cluster.zklb(&format!("lock /b/job {sasl} true")).await.unwrap();
}

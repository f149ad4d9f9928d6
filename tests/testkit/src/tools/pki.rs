//! A CA and its certificates, made by `openssl`.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use zklb_client::ClientTls;
use zklb_server::ServerTls;

const CONFIG: &str = "\
[req]\ndistinguished_name = any\n\
[ca]\ndefault_ca = ours\n\
[ours]\ndatabase = index\nserial = serial\ncrlnumber = crlnumber\nnew_certs_dir = .\n\
certificate = ca.crt\nprivate_key = ca.key\ndefault_md = sha256\ndefault_crl_days = 2\n\
policy = any\nunique_subject = no\ncopy_extensions = copy\n\
[any]\ncommonName = supplied\n\
[authority]\nbasicConstraints = critical,CA:TRUE\n\
[leaf]\nbasicConstraints = critical,CA:FALSE\n";
const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

/// A folder with `ca.crt`, and with `NAME.crt` and `NAME.key` for each name that it has issued.
pub struct Pki(TempDir);

impl Default for Pki {
    /// A new CA that has issued the certificates `server` and `client`.
    fn default() -> Self {
        let pki = Self(TempDir::new().unwrap());
        for (file, text) in
            [("config", CONFIG), ("index", ""), ("serial", "01"), ("crlnumber", "01")]
        {
            fs::write(pki.path(file), text).unwrap();
        }
        let name = format!("-subj /CN=ca-{:x} -extensions authority", fastrand::u64(..));
        pki.openssl(&format!(
            "req -x509 -config config {NEW_KEY} {name} -days 2 -keyout ca.key -out ca.crt"
        ));
        pki.issue("server");
        pki.issue("client");
        pki
    }
}

impl Pki {
    /// The path of a file in the CA's folder.
    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    /// What a file in its folder holds.
    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    /// Runs `openssl` in its folder.
    pub fn openssl(&self, arguments: &str) {
        let mut openssl = Command::new("openssl");
        let output = openssl.args(arguments.split_whitespace()).current_dir(&self.0).output();
        let output = output.expect("openssl is missing; scripts/test installs it");
        assert!(
            output.status.success(),
            "openssl {arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }

    /// Issues a certificate for 127.0.0.1 and `NAME.test`.
    pub fn issue(&self, name: &str) {
        self.issue_with(name, NEW_KEY, "-days 2");
    }

    /// Issues a certificate that expired at the start of 2021.
    pub fn issue_expired(&self, name: &str) {
        self.issue_with(name, NEW_KEY, "-startdate 20200101000000Z -enddate 20210101000000Z");
    }

    /// Issues a certificate, with the arguments `request` for `openssl req` and `signing` for `openssl ca`.
    pub fn issue_with(&self, name: &str, request: &str, signing: &str) {
        self.sign(name, Ipv4Addr::LOCALHOST, request, signing);
    }

    /// Issues a certificate for the host at `ip`.
    pub fn issue_at(&self, name: &str, ip: Ipv4Addr) {
        self.sign(name, ip, NEW_KEY, "-days 2");
    }

    fn sign(&self, name: &str, ip: Ipv4Addr, request: &str, signing: &str) {
        let names = format!("-subj /CN={name} -addext subjectAltName=IP:{ip},DNS:{name}.test");
        self.openssl(&format!(
            "req -new -config config {request} {names} -keyout {name}.key -out request"
        ));
        self.openssl(&format!(
            "ca -batch -config config -extensions leaf {signing} -in request -out {name}.crt"
        ));
    }

    /// Revokes the certificate `name`, and appends the revocation list to `ca.crt`.
    pub fn revoke(&self, name: &str) {
        self.openssl(&format!("ca -config config -revoke {name}.crt"));
        self.openssl("ca -config config -gencrl -out revoked");
        fs::write(self.path("ca.crt"), self.read("ca.crt") + &self.read("revoked")).unwrap();
    }

    /// The flags to trust this CA, which begin with `--PREFIX`.
    pub fn trust(&self, prefix: &str) -> String {
        format!("--{prefix}-ca {}", self.path("ca.crt").display())
    }

    /// The flags to show the certificate of `name`.
    pub fn identity(&self, prefix: &str, name: &str) -> String {
        let stem = self.path(name);
        format!("--{prefix}-cert {0}.crt --{prefix}-key {0}.key", stem.display())
    }

    /// The flags for mutual TLS between clients and servers, as `name`.
    pub fn mutual(&self, name: &str) -> String {
        format!("{} {}", self.trust("tls"), self.identity("tls", name))
    }

    /// The two sides of mutual TLS, for the libraries.
    pub fn sides(&self) -> (ClientTls, ServerTls) {
        let ca = self.path("ca.crt");
        let file = |file| self.path(file);
        let client = ClientTls::builder(&ca).identity(file("client.crt"), file("client.key"));
        let server = ServerTls::builder(file("server.crt"), file("server.key")).client_ca(ca);
        (client.load().unwrap(), server.load().unwrap())
    }
}

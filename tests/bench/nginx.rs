//! nginx's stream module with `least_conn`, in one process.

use zklb_localzk::free_port;
use zklb_testkit::Program;

use crate::network::far_host;

/// Starts nginx in front of `ports`. A server that has failed is tried again after a second, in place of the default
/// ten.
pub async fn run(ports: impl IntoIterator<Item = u16>) -> Program {
    let server = |port| format!("server {}:{port} fail_timeout=1s;", far_host());
    let servers = String::from_iter(ports.into_iter().map(server));
    let config = format!(
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
         daemon off;
         master_process off;
         pid pid;
         events {{ worker_connections 12000; }}
         stream {{
           upstream servers {{ least_conn; {servers} }}
           server {{ listen 127.0.0.1:PORT backlog=4096; proxy_pass servers; proxy_timeout 1h; }}
         }}"
    );
    Program::start(free_port().unwrap(), "/usr/sbin/nginx -p . -c config -e stderr", &config).await
}

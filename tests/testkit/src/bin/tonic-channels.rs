//! Usage: `tonic-channels PORT CHANNELS mixed|unary`. Stock tonic channels, as the testkit's `Clients`.

use anyhow::bail;
use zklb_testkit::stock::tonic_client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    match &Vec::from_iter(std::env::args())[1..] {
        [port, count, calls] => tonic_client::run(port.parse()?, count.parse()?, calls).await,
        _ => bail!("usage: tonic-channels PORT CHANNELS mixed|unary"),
    }
}

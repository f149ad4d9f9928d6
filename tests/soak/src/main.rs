//! The command behind `scripts/soak`.

fn main() -> anyhow::Result<()> {
    #[cfg(target_os = "linux")]
    return zklb_soak::main();
    #[cfg(not(target_os = "linux"))]
    anyhow::bail!("the soak reads /proc, and so needs Linux");
}

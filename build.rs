fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["machinist/driver/v1/driver.proto", "machinist/sim/v1/sim.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .btree_map(".")
        // These hold secrets, and get a `Debug` that leaves them out.
        .skip_debug([".machinist.driver.v1.Class", ".machinist.driver.v1.CreateRequest"])
        .compile_fds(files)?;
    Ok(())
}

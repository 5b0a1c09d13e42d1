fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/csi.proto");
    let descriptors = protox::compile(["csi.proto"], ["../../proto"])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}

//! Has the kernel write back what it has cached for a device, and for all that is stacked on it.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::Path;

use rbc_loop::run_program;

use crate::holders::loop_devices_over;

/// It blocks. Another program opens the device, since this process must never have to close it.
pub(crate) fn write_back(device: &Path) -> io::Result<()> {
    let mut stack = Vec::new();
    add_from_the_top(device.file_name().unwrap_or_default().to_owned(), &mut stack);
    let flush = |name: &OsString| {
        run_program("blockdev", &["--flushbufs"], &Path::new("/dev").join(name), None).map(drop)
    };
    // One that fails is no reason to spare the others.
    Vec::from_iter(stack.iter().map(flush)).into_iter().collect()
}

/// Partitions, loop devices and holders, such as LVM's volumes, come before the device beneath them.
fn add_from_the_top(name: OsString, stack: &mut Vec<OsString>) {
    let folder = Path::new("/sys/class/block").join(&name);
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let partitions = entries(&folder).filter(|entry| entry.path().join("partition").exists());
    let loops = loop_devices_over(&Path::new("/dev").join(&name));
    for upper in partitions.chain(loops).chain(entries(&folder.join("holders"))) {
        add_from_the_top(upper.file_name(), stack);
    }
    if !stack.contains(&name) {
        stack.push(name);
    }
}

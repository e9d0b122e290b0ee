//! What a spawned world has used is freed when it ends.

use std::path::Path;

use crate::support::{Mpi, Process, Running, Sandbox, compile, eventually};

/// Waits for the next batch of `spawn_loop.c` or `pmi_spawns.c`, and returns the proxy's process id.
fn proxy_after_batch(job: &mut Running) -> u32 {
    job.wait_for("under ");
    job.wait_for("\n").trim().parse().unwrap()
}

fn heap_kilobytes(pid: u32) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn count_files(folder: &Path) -> usize {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .map(|entry| 1 + if entry.file_type().is_ok_and(|it| it.is_dir()) { count_files(&entry.path()) } else { 0 })
        .sum()
}

/// The job's `TMPDIR`, which holds only the proxy's folder.
fn temporary_folder(sandbox: &Sandbox) -> std::path::PathBuf {
    Path::new(&sandbox.home(0)).with_file_name("tmp")
}

/// Each world holds a copy of the environment, which is made large here. The batches are small and each is retired
/// before the next, so that the load of the machine does not decide how many worlds are kept at once.
#[test]
fn memory_stays_flat_over_pmi_spawns() {
    let sandbox = Sandbox::new();
    let job = sandbox.rankrun(["-genv", "BALLAST", &"x".repeat(100_000)]);
    let mut job = job.args([&compile("pmi_spawns.c", &[]), "60", "10"]).start();
    let mut heaps = Vec::new();
    for _ in 0..6 {
        let proxy = proxy_after_batch(&mut job);
        // What stays is the proxy's folder, the one inside it, and the link to the first world's shared memory.
        eventually("the batch is retired", || count_files(&temporary_folder(&sandbox)) == 3);
        heaps.push(heap_kilobytes(proxy) + heap_kilobytes(Process::read(proxy).unwrap().parent));
        job.send("\n");
    }
    job.finish().success();
    assert!(heaps[5] < heaps[1] + 2000, "{heaps:?}");
}

#[test]
fn an_ended_world_of_open_mpi_leaves_no_file_and_no_descriptor() {
    for library in ["openmpi", "openmpi-5"] {
        let (Some(mpi), sandbox) = (Mpi::find(library), Sandbox::new()) else { return };
        let mut job = sandbox.rankrun([&mpi.build("spawn_loop.c", &[]), "3", "1"]).envs(mpi.env()).start();
        let mut usage = Vec::new();
        for world in 1..=3 {
            let (proxy, folder) = (proxy_after_batch(&mut job), temporary_folder(&sandbox));
            let own = std::fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
            assert!(own.join("0").exists());
            eventually("the world is retired", || !own.join(world.to_string()).exists());
            usage.push((count_files(&folder), count_files(Path::new(&format!("/proc/{proxy}/fd")))));
            job.send("\n");
        }
        job.finish().success();
        assert_eq!(usage, [usage[0]; 3], "{library}");
    }
}

//! The HTML page, as Chromium shows it.

use serde_json::{Value, json};

use crate::support::{Cluster, Mpi, Sandbox, need};

const HOSTILE: &str = r#""'></title></style></pre><img src=x onerror=alert(1)><script>alert(1)</script>&lt;"#;

/// Shows a page in a light and in a dark frame, the latter as narrow as a phone, and tells what is to be seen in each.
const VIEWER: &str = r#"<!DOCTYPE html>
<iframe src="page.html" style="color-scheme: light; width: 1000px"></iframe>
<iframe src="page.html" style="color-scheme: dark; width: 380px"></iframe>
<script>
onload = () => {
  const views = [...document.querySelectorAll("iframe")].map(({ contentWindow: view, contentDocument: page }) => {
    const all = (selector) => [...page.querySelectorAll(selector)];
    const colour = (element) => view.getComputedStyle(element).backgroundColor;
    const layers = all("label").map((label) => (label.click(), [label.textContent, all(".cells i").map(colour)]));
    return {
      title: page.title,
      text: page.body.innerText,
      headings: all("h1, h2").map((heading) => heading.textContent),
      cells: all(".cells i").map((cell) => cell.title),
      sites: all(".sites tr").map((row) => [...row.cells].map((cell) => cell.textContent)),
      calls: all(".calls tr").map((row) => [...row.cells].map((cell) => cell.innerText)),
      flows: all(".matrix title").map((title) => title.textContent),
      layers: Object.fromEntries(layers),
      brightness: Number(colour(page.body).match(/\d+/)[0]),
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      active: all("script, img, a, iframe, [src], [onerror]").length,
      loaded: view.performance.getEntriesByType("resource").length,
    };
  });
  document.body.textContent = "seen:" + encodeURIComponent(JSON.stringify(views)) + ":seen";
};
</script>"#;

/// Checks what holds for every page, and returns the light view of `page.html`.
fn view(sandbox: &Sandbox, chromium: &str) -> Value {
    let viewer = format!("file://{}", sandbox.write("viewer.html", VIEWER));
    let flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update \
                 --disable-sync --disable-quic --allow-file-access-from-files --user-data-dir=profile --dump-dom";
    let browser = sandbox.command(chromium).args(flags.split(' ')).arg("--host-resolver-rules=MAP * ~NOTFOUND");
    let done = browser.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox")).arg(viewer).run().success();
    let seen =
        done.stdout.split_once("<body>seen:").and_then(|(_, rest)| rest.split_once(":seen")).expect(&done.stdout).0;
    let mut pieces = seen.split('%');
    let mut bytes = pieces.next().unwrap().as_bytes().to_vec();
    for piece in pieces {
        bytes.push(u8::from_str_radix(&piece[..2], 16).unwrap());
        bytes.extend(&piece.as_bytes()[2..]);
    }
    let [light, dark]: [Value; 2] = serde_json::from_slice(&bytes).unwrap();
    assert!(light["brightness"].as_u64() > Some(200) && dark["brightness"].as_u64() < Some(50), "{light} {dark}");
    for view in [&light, &dark] {
        assert_eq!([&view["overflow"], &view["active"], &view["loaded"]], [0; 3], "{view}");
    }
    light
}

#[test]
fn the_page_of_a_killed_job_points_out_the_large_rank() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let Some(chromium) = need("chromium", "chromium") else { return };
    let job = cluster.rankrun(["--report", "page.html", "--no-history", "-hosts", &cluster.hosts(), "-n", "3"]);
    job.args([&mpi.build("holds_memory.c", &[]), "240", "kill"]).envs(mpi.env()).run().failure();
    let seen = view(&cluster, &chromium);
    let headline = seen["headings"][0].as_str().unwrap();
    assert!(headline.starts_with("Rank 2 on ") && headline.contains("died of SIGKILL"), "{seen}");
    assert!(seen["text"].as_str().unwrap().contains(" MB for rank 2."), "{seen}");
    // The cells go by host, and the first host has ranks 0 and 2.
    assert!(seen["cells"][1].as_str().unwrap().starts_with("rank 2\ndied of SIGKILL"), "{seen}");
    let [ends, sizes] = ["How they ended", "Peak memory"].map(|layer| &seen["layers"][layer]);
    assert!(sizes[0] == sizes[2] && sizes[0] != sizes[1] && sizes[1] != ends[1], "{seen}");
}

#[test]
fn the_page_of_a_slow_job_names_the_late_rank_its_call_site_and_the_messages() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let Some(chromium) = need("chromium", "chromium") else { return };
    let job = cluster.rankrun(["--report", "page.html", "--events", "events", "--yield", "-hosts", &cluster.hosts()]);
    let done = job.args(["-n", "3", &mpi.build("late_rank.c", &[]), "1"]).envs(mpi.env()).run().success();
    assert_eq!(done.stderr, "", "only --summary speaks on the console");
    let seen = view(&cluster, &chromium);
    let late = format!("Rank 1 on {} holds the others up", cluster.host(2));
    assert!(seen["text"].as_str().unwrap().split_once("Command").unwrap().0.contains(&late), "{seen}");
    assert!(seen["cells"][2].as_str().unwrap().starts_with("rank 1\nholds the others up"), "{seen}");
    let shares = &seen["layers"]["Time in MPI"];
    assert!(shares[0] != shares[2] && shares[1] != shares[2], "{seen}");
    let hottest = &seen["sites"][1];
    assert_eq!([&hottest[0], &hottest[6], &hottest[7]], ["MPI_Allreduce", "3", "15"], "{seen}");
    assert!(hottest[1].as_str().unwrap().starts_with("main late_rank.c:"), "{seen}");
    // In each of five steps, a rank sends 8,000 bytes twice to the one before it.
    let flows = [(0, 2), (1, 0), (2, 1)].map(|(from, to)| format!("rank {from} to rank {to}: 78 kB in 10 messages"));
    assert_eq!(seen["flows"], json!(flows));

    cluster.rankrun(["report", "events"]).run().success().stdout_has(&late);
    let again = cluster.rankrun(["report", "events", "--html", "-"]).run().success();
    again.stdout_has(&late).stdout_has(&flows[0]);
}

#[test]
fn the_page_and_the_record_of_a_checked_job_lead_with_its_error() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let Some(chromium) = need("chromium", "chromium") else { return };
    let job = cluster.rankrun(["--check", "--report", "page.html", "-hosts", &cluster.hosts(), "-n", "2"]);
    job.arg(mpi.build("recv_cycle.c", &[])).envs(mpi.env()).run().exits(1);
    let seen = view(&cluster, &chromium);
    assert_eq!([&seen["headings"][0], &seen["headings"][1]], ["Deadlock on MPI_COMM_WORLD", "What --check found"]);
    let calls = seen["calls"].to_string();
    assert!(
        ["waiting for rank", "tag 42", "exchange_halo recv_cycle.c:10"].iter().all(|it| calls.contains(it)),
        "{seen}"
    );
    assert!(seen["cells"][0].as_str().unwrap().starts_with("rank 0\nMPI_Recv at recv_cycle.c:10"), "{seen}");

    cluster.assert_nothing_left();
    cluster.rankrun(["jobs", "--all"]).run().success().stdout_has("deadlocked");
    cluster.rankrun(["report"]).run().success().stdout_has("error: deadlock").stdout_has("recv_cycle.c:10");
}

#[test]
fn text_from_programs_paths_and_hosts_stays_text() {
    let Some(chromium) = need("chromium", "chromium") else { return };
    fn poison(value: &mut Value, name: &str) {
        let tags = ["event", "kind", "how", "stage", "by", "occasion", "state", "ranks", "at", "from", "to"];
        match value {
            Value::String(text) if !tags.contains(&name) => *text = format!("{HOSTILE}{text}"),
            Value::Array(items) => items.iter_mut().for_each(|item| poison(item, name)),
            Value::Object(fields) => fields.iter_mut().for_each(|(name, value)| poison(value, name)),
            _ => {}
        }
    }
    let mut events = String::new();
    for line in include_str!("../../../launcher/src/records/record-v1.jsonl").lines() {
        let mut event = serde_json::from_str(line).unwrap();
        poison(&mut event, "");
        events += &format!("{event}\n");
    }
    let sandbox = Sandbox::new();
    sandbox.write("events", events);
    assert_eq!(sandbox.rankrun(["report", "events", "--html", "page.html"]).run().success().stderr, "");
    let seen = view(&sandbox, &chromium);
    assert!(seen["text"].as_str().unwrap().matches(HOSTILE).count() > 5, "{seen}");
    assert!(seen["title"].as_str().unwrap().starts_with(r#""'></title>"#), "{seen}");
    assert!(["cells", "sites", "flows", "calls"].iter().all(|part| seen[part] != json!([])), "{seen}");
}

#[test]
fn a_page_that_cannot_be_written_is_an_error() {
    let sandbox = Sandbox::new();
    let refused = sandbox.rankrun(["--report", "absent/page.html", "echo", "ran"]).run().exits(255);
    assert_eq!(refused.stderr_has("cannot create absent/page.html").stdout, "");
    sandbox.rankrun(["--report", "both", "--events", "both", "true"]).run().exits(255).stderr_has("the same file");
    sandbox.rankrun(["true"]).env("RANKRUN_REPORT", "/dev/full").run().exits(255).stderr_has("No space left on device");
}

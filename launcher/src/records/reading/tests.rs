use super::*;
use crate::render::{account, html};

const STORED: &str = include_str!("../record-v1.jsonl");

fn told(text: impl AsRef<[u8]>) -> String {
    account::text(&read(text.as_ref()).unwrap().record)
}

#[test]
fn the_stored_record_of_version_1_opens_whole() {
    let Found { record, skipped } = read(STORED.as_bytes()).unwrap();
    assert_eq!((record.lines().len(), skipped), (STORED.lines().count(), None));
    assert!(record.launch().is_some() && record.finish().is_some() && record.memory().is_some());
    assert!(record.diagnosis().is_some() && record.summary().is_some() && !record.findings().is_empty());
    assert!(account::text(&record).contains("[0,2-3]  MPI_Barrier at late_rank.c:71"));
    assert!(html::page(&record).contains("waiting for rank 1"));
}

#[test]
fn an_editor_changes_nothing_by_saving_the_file() {
    assert_eq!(told(format!("\u{feff}{}\r\n", STORED.replace('\n', "\r\n"))), told(STORED));
    assert_eq!(told(STORED.trim_end()), told(STORED));
}

#[test]
fn a_file_that_is_cut_anywhere_tells_what_it_has() {
    let first_line = STORED.find('\n').unwrap();
    for length in (first_line..STORED.len() - 1).step_by(37) {
        let Found { record, skipped } = read(&STORED.as_bytes()[..length]).unwrap();
        assert!(record.launch().is_some() && record.finish().is_none() && skipped.is_none(), "{length}");
    }
}

#[test]
fn other_lines_are_counted_and_other_files_are_refused() {
    let mixed = STORED.replacen('\n', "\nhello\n{\"version\":7}\n", 1);
    assert_eq!(read(mixed.as_bytes()).unwrap().skipped, Some((2, 2)));
    assert!(matches!(read(&b"hello\n"[..]), Err(Unreadable::NoEvents)));
    assert!(matches!(read(&b"{\"version\":2}\n"[..]), Err(Unreadable::Newer(_))));
}

#[test]
fn fuzz_record() {
    let extreme = STORED.replace("\"ranks\":\"", "\"ranks\":\"0-4000000000,").replace("\"time\":", "\"time\":-");
    rankrun_fuzz::run([STORED, &extreme], |input| {
        read(input.bytes).map(|found| (account::text(&found.record), html::page(&found.record))).is_ok()
    });
}

use serde_json::Value;

use super::*;
use crate::render::samples;

fn is_prose(record: &serde_json::Map<String, Value>, key: &str) -> bool {
    let is_ours = record.get("event").is_some_and(|event| event == "note" || event == "summary" || event == "finding");
    ["report", "problem", "reason", "headline", "advice", "arguments"].contains(&key) || (key == "text" && is_ours)
}

/// Whether `now` has every field of `then`, unchanged. Prose is for people, and may be reworded.
fn keeps(then: &Value, now: &Value) -> bool {
    match (then, now) {
        (Value::Object(then), Value::Object(now)) => {
            then.iter().all(|(key, value)| now.get(key).is_some_and(|now| is_prose(then, key) || keeps(value, now)))
        }
        (Value::Array(then), Value::Array(now)) => {
            then.len() == now.len() && then.iter().zip(now).all(|(then, now)| keeps(then, now))
        }
        _ => then == now,
    }
}

#[test]
fn version_1_is_still_written() {
    let layout = samples::layout(4, 2);
    let lines = samples::events().into_iter().map(|event| line(&event, &layout, Duration::from_millis(1250)));
    let now: Vec<Value> = lines.map(|line| serde_json::from_slice(&line).unwrap()).collect();
    for then in include_str!("../events-v1.jsonl").lines() {
        assert!(now.iter().any(|now| keeps(&serde_json::from_str(then).unwrap(), now)), "no longer written: {then}");
    }
}

#[test]
fn the_manual_has_every_name() {
    fn names(value: &Value) -> Vec<&str> {
        let tags = ["event", "kind", "how", "stage", "by", "link"].into_iter().filter_map(|tag| value[tag].as_str());
        match value {
            Value::Object(fields) => {
                let within = fields
                    .iter()
                    .filter(|(name, _)| !["stacks", "caller", "busy_in"].contains(&name.as_str()))
                    .flat_map(|(_, value)| names(value));
                fields.keys().map(String::as_str).chain(tags).chain(within).collect()
            }
            Value::Array(items) => items.iter().flat_map(names).collect(),
            _ => Vec::new(),
        }
    }
    for event in samples::events() {
        let value = serde_json::from_slice(&line(&event, &samples::layout(4, 2), Duration::ZERO)).unwrap();
        for name in names(&value) {
            assert!(include_str!("../../../../docs/events.md").contains(&format!("`{name}`")), "{name}");
        }
    }
}

#[test]
fn the_stored_sample_is_read_back_whole() {
    for stored in include_str!("../events-v1.jsonl").lines() {
        let again = serde_json::to_value(read(stored.as_bytes()).unwrap()).unwrap();
        assert!(keeps(&serde_json::from_str(stored).unwrap(), &again), "{stored}\nbecame {again}");
    }
}

#[test]
fn the_logs_that_the_last_release_wrote_are_read_without_losing_a_field() {
    let logs = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stored/8ce76c7/events")).unwrap();
    let texts = Vec::from_iter(logs.map(|log| std::fs::read_to_string(log.unwrap().path()).unwrap()));
    assert!(!texts.is_empty());
    for stored in texts.iter().flat_map(|text| text.lines()) {
        let again = serde_json::to_value(read(stored.as_bytes()).unwrap()).unwrap();
        assert_eq!(again, serde_json::from_str::<Value>(stored).unwrap());
    }
}

#[test]
fn every_event_is_read_as_it_was_written() {
    let layout = samples::layout(4, 2);
    for event in samples::events() {
        assert_eq!(read(&line(&event, &layout, Duration::ZERO)).unwrap().event, record(&event, &layout));
    }
}

#[test]
fn additions_of_a_later_release_are_read_and_a_later_version_is_refused() {
    let event = |text: &str| read(format!(r#"{{"version":1,"time":0,{text}}}"#).as_bytes()).unwrap().event;
    assert_eq!(event(r#""event":"migrated","host":"n1""#), record::Event::Unknown);
    assert_eq!(event(r#""event":"heard","host":"n1","rack":4"#), record::Event::Heard { host: "n1".into() });
    let finished = event(r#""event":"finished","status":1,"cause":{"kind":"flood","depth":2},"ended":[]"#);
    assert!(matches!(finished, record::Event::Finished { cause: Some(record::Cause::Unknown), .. }));
    assert!(matches!(read(br#"{"version":2,"when":"now"}"#), Err(ReadError::Version(2))));
    assert!(matches!(read(br#"{"version":1,"time":0,"event":"hea"#), Err(ReadError::Malformed(_))));
}

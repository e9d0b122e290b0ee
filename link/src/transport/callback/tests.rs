use std::ffi::OsString;
use std::time::Duration;

use rankrun_protocol::transport::{Host, Listen};
use tokio::task::LocalSet;

use super::wire::{CallerId, Hello, Instruction, Purpose};
use super::*;
use crate::transport::secure::Contact;

fn targets(names: &[&str]) -> Vec<Target> {
    (10..).zip(names).map(|(id, name)| Target { id, host: Host::named(*name) }).collect()
}

fn on_loopback() -> Rc<CallbackListener> {
    CallbackListener::open(&Listen { interface: Some("lo".into()), ..Listen::default() }).unwrap()
}

async fn say(listener: &CallbackListener, key: &Key, hello: Hello) -> crate::transport::secure::Connection {
    let mut connection =
        Dialer::new(key.clone()).unwrap().dial(listener.contact(), Duration::from_secs(30)).await.unwrap();
    connection.send(&hello).await.unwrap();
    connection
}

async fn refusal(listener: &CallbackListener, key: &Key, hello: Hello) -> String {
    match say(listener, key, hello).await.receive().await.unwrap() {
        Instruction::Refused(why) => why,
        _ => panic!("the caller was let in"),
    }
}

fn arrive(who: CallerId) -> Hello {
    Hello::new(Purpose::Arrive(who))
}

#[test]
fn the_arguments_survive_a_command_line() {
    for (names, id, token) in [(&["10.0.0.1"][..], None, None), (&["fd00::1", "a", "::1"], Some(3), Some("ab"))] {
        let names = names.iter().map(ToString::to_string).collect();
        let contact = Contact { names, port: 4000, key: Key::generate().public() };
        let args = CallbackArgs { id, token: token.map(String::from), ..CallbackArgs::new(&contact) };
        let words: Vec<OsString> = args.words().into_iter().map(Into::into).collect();
        assert_eq!(CallbackArgs::parse(&words[1..]), Some(args));
        assert_eq!(CallbackArgs::parse(&words[1..3]), None);
    }
}

#[tokio::test]
async fn a_token_works_once_for_each_of_its_nodes_and_for_nothing_else() {
    let test = async {
        let (listener, token) = (on_loopback(), Key::generate());
        listener.expect(token.public(), &targets(&["a", "b"]));
        let stranger = refusal(&listener, &Key::generate(), arrive(CallerId::Id(10))).await;
        assert_eq!(stranger, "the token is not this job's");
        assert_eq!(refusal(&listener, &token, arrive(CallerId::Id(12))).await, "the token is not for this node");
        assert_eq!(refusal(&listener, &token, Hello::new(Purpose::Adopt)).await, "the token is not this job's");
        for id in [10, 11] {
            let _caller = say(&listener, &token, arrive(CallerId::Id(id))).await;
            let _kept = listener.keep(id).await.unwrap();
            assert_eq!(refusal(&listener, &token, arrive(CallerId::Id(id))).await, "the token has been used already");
        }
    };
    LocalSet::new().run_until(test).await;
}

#[tokio::test]
async fn slurm_nodes_are_known_by_name_before_number() {
    let test = async {
        let (listener, token) = (on_loopback(), Key::generate());
        listener.expect(token.public(), &targets(&["n2", "n1.example", "alias"]));
        for (name, index, id) in [("n1", 0, 11), ("n2", 1, 10), ("n3", 2, 12)] {
            let _caller =
                say(&listener, &token, arrive(CallerId::SlurmNode { name: name.into(), index: Some(index) })).await;
            tokio::time::timeout(Duration::from_secs(30), listener.keep(id)).await.unwrap().unwrap();
        }
    };
    LocalSet::new().run_until(test).await;
}

#[tokio::test]
async fn another_build_fails_its_node() {
    let test = async {
        let (listener, token) = (on_loopback(), Key::generate());
        listener.expect(token.public(), &targets(&["a"]));
        let hello = Hello { build: "other".into(), ..arrive(CallerId::Id(10)) };
        assert_eq!(refusal(&listener, &token, hello).await, "this rankrun is another build than the launcher");
        assert_eq!(listener.keep(10).await.err().unwrap().problem, "its rankrun is another build");
    };
    LocalSet::new().run_until(test).await;
}

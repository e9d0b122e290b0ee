use std::ffi::OsString;
use std::time::Duration;

use rankrun_protocol::transport::Host;
use tokio::task::LocalSet;

use super::wire::{Hello, Instruction, Purpose, Who};
use super::*;
use crate::transport::quic::Contact;

fn targets(names: &[&str]) -> Vec<Target> {
    (10..).zip(names).map(|(id, name)| Target { id, host: Host::named(*name) }).collect()
}

fn on_loopback() -> Rc<Switchboard> {
    Switchboard::open(&Listen { interface: Some("lo".into()), ..Listen::default() }).unwrap()
}

async fn say(switchboard: &Switchboard, key: &Key, hello: Hello) -> crate::transport::quic::Line {
    let mut line =
        Dialer::new(key.clone()).unwrap().dial(switchboard.contact(), Duration::from_secs(30)).await.unwrap();
    line.send(&hello).await.unwrap();
    line
}

async fn refusal(switchboard: &Switchboard, key: &Key, hello: Hello) -> String {
    match say(switchboard, key, hello).await.receive().await.unwrap() {
        Instruction::Refused(why) => why,
        _ => panic!("the caller was let in"),
    }
}

fn arrive(who: Who) -> Hello {
    Hello::new(Purpose::Arrive(who))
}

#[test]
fn an_invitation_survives_its_command_line() {
    for (names, id, token) in [(&["10.0.0.1"][..], None, None), (&["fd00::1", "a", "::1"], Some(3), Some("ab"))] {
        let names = names.iter().map(ToString::to_string).collect();
        let contact = Contact { names, port: 4000, key: Key::generate().public() };
        let invitation = Invitation { contact, id, token: token.map(String::from) };
        let words: Vec<OsString> = invitation.words().into_iter().map(Into::into).collect();
        assert_eq!(Invitation::parse(&words[1..]), Some(invitation));
        assert_eq!(Invitation::parse(&words[1..3]), None);
    }
}

#[tokio::test]
async fn a_token_works_once_for_each_of_its_nodes_and_for_nothing_else() {
    let test = async {
        let (switchboard, token) = (on_loopback(), Key::generate());
        switchboard.expect(token.public(), &targets(&["a", "b"]));
        let stranger = refusal(&switchboard, &Key::generate(), arrive(Who::Id(10))).await;
        assert_eq!(stranger, "the token is not this job's");
        assert_eq!(refusal(&switchboard, &token, arrive(Who::Id(12))).await, "the token is not for this node");
        assert_eq!(refusal(&switchboard, &token, Hello::new(Purpose::Adopt)).await, "the token is not this job's");
        for id in [10, 11] {
            let _caller = say(&switchboard, &token, arrive(Who::Id(id))).await;
            let _kept = switchboard.keep(id).await.unwrap();
            assert_eq!(refusal(&switchboard, &token, arrive(Who::Id(id))).await, "the token has been used already");
        }
    };
    LocalSet::new().run_until(test).await;
}

#[tokio::test]
async fn slurm_nodes_are_known_by_name_before_number() {
    let test = async {
        let (switchboard, token) = (on_loopback(), Key::generate());
        switchboard.expect(token.public(), &targets(&["n2", "n1.example", "alias"]));
        for (name, index, id) in [("n1", 0, 11), ("n2", 1, 10), ("n3", 2, 12)] {
            let _caller =
                say(&switchboard, &token, arrive(Who::SlurmNode { name: name.into(), index: Some(index) })).await;
            tokio::time::timeout(Duration::from_secs(30), switchboard.keep(id)).await.unwrap().unwrap();
        }
    };
    LocalSet::new().run_until(test).await;
}

#[tokio::test]
async fn another_build_fails_its_node() {
    let test = async {
        let (switchboard, token) = (on_loopback(), Key::generate());
        switchboard.expect(token.public(), &targets(&["a"]));
        let hello = Hello { build: "other".into(), ..arrive(Who::Id(10)) };
        assert_eq!(refusal(&switchboard, &token, hello).await, "this rankrun is another build than the launcher");
        assert_eq!(switchboard.keep(10).await.err().unwrap().problem, "its rankrun is another build");
    };
    LocalSet::new().run_until(test).await;
}

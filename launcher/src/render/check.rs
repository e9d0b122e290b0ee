//! The findings of `--check`, and the calls that ranks have pending, in words for a newcomer to MPI.

use rankrun_protocol::Ranks;
use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::check::{Data, Direction, Gap, Involved, Mistake, MistakeKind, Object, Origin, Tag};

use super::summary::why_unobserved;
use super::words::{self, by_number, named, quoted, subject};

const MOST_ROWS: usize = 16;

/// The text has no newline at its end.
pub fn text(mistake: &Mistake) -> String {
    let mut lines = vec![format!("{}: {}", severity(mistake), headline(mistake))];
    let shared = shared_communicator(mistake);
    let label = |call: &Involved| match mistake.kind {
        MistakeKind::Deadlock => waiting(call, by_number(&call.ranks, "waits", "wait")),
        MistakeKind::HiddenDeadlock => waiting(call, "would wait"),
        _ => format!("[{}]", words::brief(&call.ranks)),
    };
    let names_peers = !matches!(mistake.kind, MistakeKind::Deadlock | MistakeKind::HiddenDeadlock);
    lines.extend(table(&mistake.calls, |call| (label(call), call_with(call, names_peers, shared.is_none()))));
    lines.extend(mistake.near_misses.iter().map(|send| near_miss(send, shared)));
    if mistake.is_partial {
        lines.push("There were too many cases to list them all.".into());
    }
    lines.push(advice(mistake));
    lines.join("\n  ")
}

/// One line for each call, or none if there is no call.
pub fn pending(calls: &[Involved]) -> Vec<String> {
    let has_others =
        calls.iter().any(|call| call.arguments.communicator.as_ref().is_some_and(|it| *it != Origin::World));
    table(calls, |call| match call.arguments.awaited_in {
        Some(_) => (waiting(call, by_number(&call.ranks, "waits", "wait")), call_with(call, false, has_others)),
        None => (
            format!("{} {} begun", named(&call.ranks), by_number(&call.ranks, "has", "have")),
            call_with(call, true, has_others),
        ),
    })
}

pub fn severity(mistake: &Mistake) -> &'static str {
    if mistake.is_error() { "error" } else { "warning" }
}

pub fn headline(mistake: &Mistake) -> String {
    let Some(first) = mistake.calls.first() else { return "a mistake in the use of MPI".into() };
    let (call, ranks) = (quoted(&first.site.call), mistake.ranks());
    let on = shared_communicator(mistake).map_or(String::new(), |origin| format!(" on {}", communicator(origin)));
    let does = |one: &str, many: &str| format!("{} {}", named(&ranks), by_number(&ranks, one, many));
    match mistake.kind {
        MistakeKind::SkippedCollective => {
            let absent = mistake.calls.iter().filter(|it| it.arguments.communicator.is_none());
            format!("{} never called {call}{on}", named(&Ranks::union(absent.map(|it| &it.ranks))))
        }
        MistakeKind::DifferentCollectives => format!("ranks call different collectives at the same point{on}"),
        MistakeKind::DifferentRoots => format!("ranks pass different roots to {call}{on}"),
        MistakeKind::DifferentOperators => format!("ranks pass different operations to {call}{on}"),
        MistakeKind::DifferentSignatures => format!("ranks disagree on the count or datatype in {call}{on}"),
        MistakeKind::PartlyInPlace => format!("only some ranks pass MPI_IN_PLACE to {call}{on}"),
        MistakeKind::EarlierCollective => format!("ranks disagreed in a collective{on}, some time before these"),
        MistakeKind::DifferentGroups => format!("ranks pass groups to {call}{on} that their members do not pass"),
        MistakeKind::GroupNotSubset => {
            format!("{} {call} a group with ranks from outside the communicator", does("passes", "pass"))
        }
        MistakeKind::Deadlock => format!("deadlock{on}"),
        MistakeKind::HiddenDeadlock => format!("a deadlock{on} that only buffering hides"),
        MistakeKind::Unreceived if first.count > Some(1) || ranks.len() > 1 => {
            format!("messages{on} were never received")
        }
        MistakeKind::Unreceived => format!("a message{on} was never received"),
        MistakeKind::WrongType => format!("a message{on} was received as another type"),
        MistakeKind::SendBufferChanged => {
            format!("{} the buffer of {call} while it was in use", does("changed", "changed"))
        }
        MistakeKind::BuffersOverlap => {
            format!("{} into a buffer that overlaps another in use", does("receives", "receive"))
        }
        MistakeKind::EpochLeftOpen => format!("{} a window while an epoch is open", does("frees", "free")),
        MistakeKind::OutsideEpoch => format!("{} {call} outside an epoch", does("calls", "call")),
        MistakeKind::LibraryError if mistake.calls.len() > 1 => {
            format!("the MPI library ran out of communicators in {call}")
        }
        MistakeKind::LibraryError => format!("the MPI library raised an error in {call} on {}", named(&first.ranks)),
        MistakeKind::MissingFinalize => format!("{} ended without MPI_Finalize, after this call", named(&ranks)),
        MistakeKind::ErrorReturned => format!("{call} returned an error on {}", named(&ranks)),
        MistakeKind::Leak(object) => {
            let count = mistake.calls.iter().filter_map(|it| it.count).max().unwrap_or(1);
            let verb = if object == Object::Request {
                "completed"
            } else if object == Object::File {
                "closed"
            } else {
                "freed"
            };
            format!("{} never {verb} {}", named(&ranks), counted(count, noun(object)))
        }
    }
}

/// The rule that was broken, and what to do about it.
pub fn advice(mistake: &Mistake) -> String {
    match mistake.kind {
        MistakeKind::SkippedCollective | MistakeKind::DifferentCollectives => {
            "Every rank of a communicator must call each collective, in the same order."
        }
        MistakeKind::DifferentRoots => "Every rank of a communicator must name the same root.",
        MistakeKind::DifferentOperators => "Every rank of a communicator must pass the same operation.",
        MistakeKind::DifferentSignatures => {
            "In a collective, each rank must receive exactly as many elements as it is sent, and of the same type."
        }
        MistakeKind::PartlyInPlace => "In a collective without a root, all ranks must pass MPI_IN_PLACE, or none.",
        MistakeKind::EarlierCollective => {
            "Every rank must call each collective in the same order, with matching arguments. The call that differed \
             is no longer on record; a shorter run would show it."
        }
        MistakeKind::DifferentGroups => {
            "If any rank passes a group, every member of that group must pass the same one. Other ranks may pass \
             MPI_GROUP_EMPTY."
        }
        MistakeKind::GroupNotSubset => "The group must hold only ranks of the communicator that is passed with it.",
        MistakeKind::Deadlock if !mistake.near_misses.is_empty() => {
            "A receive takes only a message with its own source, tag and communicator."
        }
        MistakeKind::Deadlock if mistake.calls.iter().any(|call| call.arguments.awaited_in.is_none()) => {
            "A rank that has called MPI_Finalize sends and receives nothing more."
        }
        MistakeKind::Deadlock if mistake.calls.iter().any(|call| call.arguments.direction.is_none()) => {
            "A collective may wait for every rank of its communicator, so all must be able to reach it."
        }
        MistakeKind::Deadlock => {
            "Each rank waits for a call that another makes only later, or never. Change their order, or use \
             MPI_Sendrecv, MPI_Isend or MPI_Irecv."
        }
        MistakeKind::HiddenDeadlock => {
            "A send may wait for its receive, and a collective for every rank, so this can hang with larger messages \
             or another MPI. Change the order, or use MPI_Sendrecv or MPI_Irecv."
        }
        MistakeKind::Unreceived => "Every message must be received before its receiver calls MPI_Finalize.",
        MistakeKind::WrongType => "A message must be received with the datatype that it was sent with.",
        MistakeKind::SendBufferChanged => {
            "The buffer must stay as it is, and stay allocated, until a call such as MPI_Wait has completed the operation."
        }
        MistakeKind::BuffersOverlap => "Until a receive has completed, no other send or receive may use its buffer.",
        MistakeKind::EpochLeftOpen => {
            "Close each epoch before MPI_Win_free, with MPI_Win_fence, MPI_Win_unlock, MPI_Win_complete or MPI_Win_wait."
        }
        MistakeKind::OutsideEpoch => {
            "A one-sided call must follow MPI_Win_fence, MPI_Win_start, or a lock on its target, and precede their end."
        }
        MistakeKind::LibraryError if mistake.calls.len() > 1 => {
            "A library has room for only so many. Call MPI_Comm_free on each that is no longer needed."
        }
        MistakeKind::LibraryError => "The library's own message says what went wrong.",
        MistakeKind::ErrorReturned => "The program's error handler let it go on, so check that it deals with the error.",
        MistakeKind::Leak(Object::Request) => "Complete each with MPI_Wait or MPI_Test, or free it with MPI_Request_free.",
        MistakeKind::MissingFinalize => "Every rank must call MPI_Finalize before it ends, or its last messages may be lost.",
        MistakeKind::Leak(Object::Communicator) => "Free each with MPI_Comm_free: a library has room for only so many.",
        MistakeKind::Leak(Object::Group) => "Free each with MPI_Group_free.",
        MistakeKind::Leak(Object::Datatype) => "Free each with MPI_Type_free.",
        MistakeKind::Leak(Object::Window) => "Free each with MPI_Win_free.",
        MistakeKind::Leak(Object::File) => "Close each with MPI_File_close, or its data may be lost.",
        MistakeKind::Leak(Object::Operator) => "Free each with MPI_Op_free.",
    }
    .into()
}

pub fn unchecked(ranks: &Ranks, gap: Gap) -> String {
    let who = format!("{} {}", named(ranks), by_number(ranks, "was", "were"));
    match gap {
        Gap::Unobserved(reason) => format!("{who} not checked: {}", why_unobserved(reason)),
        Gap::LostCount => {
            format!("{who} not checked: an MPI call was left by an exception or a signal, or too many threads call MPI")
        }
        Gap::Forgotten => format!("{who} not checked at the end: only the last programs of a host are kept"),
        Gap::Unanswered => format!("{who} not checked at the end: the host did not answer"),
        Gap::Messages => {
            format!("{who} checked only in part: there were too many peers, tags or requests to follow every message")
        }
        Gap::Communicators => {
            format!("{who} checked only in part: there were too many communicators to keep them all on record")
        }
        Gap::Unnamed => format!(
            "{who} checked only in part: calls on a communicator that joins separate jobs or worlds are not compared"
        ),
        Gap::Unexamined => format!("{who} checked only in part: there were too many differences to look into each"),
    }
}

/// The arguments that matter, such as `to rank 1, tag 7, on MPI_COMM_WORLD`.
pub fn arguments(call: &Involved) -> String {
    argument_list(call, true, true).join(", ")
}

fn call_with(call: &Involved, names_peers: bool, names_communicator: bool) -> String {
    [vec![quoted(&call.site.call)], argument_list(call, names_peers, names_communicator)].concat().join(", ")
}

fn argument_list(call: &Involved, names_peers: bool, names_communicator: bool) -> Vec<String> {
    let it = &call.arguments;
    let peers = it.direction.filter(|_| names_peers).and_then(|direction| match direction {
        Direction::FromAny => Some("from any rank".to_owned()),
        _ if call.peers.is_empty() => None,
        Direction::To => Some(format!("to {}", named(&call.peers))),
        Direction::From => Some(format!("from {}", named(&call.peers))),
    });
    let amounts = match (&it.sent, &it.received) {
        (Some(sent), Some(received)) if sent != received => {
            Some(format!("sends {}, receives {}", data(sent), data(received)))
        }
        (Some(only), _) | (_, Some(only)) if it.direction.is_some() || it.sent == it.received => Some(data(only)),
        (Some(sent), _) => Some(format!("sends {}", data(sent))),
        (_, received) => received.as_ref().map(|received| format!("receives {}", data(received))),
    };
    let group = it.group.map(|group| {
        let size = if group.size == 0 { String::new() } else { format!(" of {}", group.size) };
        format!("a group{size} {} the caller", if group.includes_caller { "with" } else { "without" })
    });
    let parts = [
        peers,
        it.tag.map(tag),
        it.root.map(|root| {
            format!("root {}{}", root.rank, if root.is_in_second_group { " of the other group" } else { "" })
        }),
        it.operator
            .as_deref()
            .map(|name| if name.is_empty() { "an operation of its own".into() } else { quoted(name) }),
        it.is_in_place.filter(|&is_in_place| is_in_place).map(|_| "MPI_IN_PLACE".into()),
        amounts,
        group,
        it.error.as_deref().map(quoted),
        call.count.filter(|&count| count > 1).map(|count| format!("{count} times")),
        it.communicator.as_ref().filter(|_| names_communicator).map(|origin| format!("on {}", communicator(origin))),
    ];
    parts.into_iter().flatten().collect()
}

/// The columns are the two that `row` gives, the calling function, and its line.
fn table(calls: &[Involved], row: impl Fn(&Involved) -> (String, String)) -> Vec<String> {
    let cells = |call: &Involved| {
        let ((label, what), mut place) = (row(call), place(&call.site));
        if let Some(wait) = call.arguments.awaited_in.as_ref().filter(|&wait| *wait != call.site) {
            place += &format!(", in {} at {}", quoted(&wait.call), self::place(wait));
        }
        [label, what, quoted(call.site.frame.function.as_deref().unwrap_or_default()), place]
    };
    let rows = Vec::from_iter(calls.iter().take(MOST_ROWS).map(cells));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let (first, second, third) = (width(0), width(1), width(2));
    let line = |[label, what, function, place]: &[String; 4]| {
        format!("{label:first$}  {what:second$}    {function:third$}  {place}")
    };
    let more = calls.len().checked_sub(MOST_ROWS).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    rows.iter().map(line).chain(more).collect()
}

/// `rank 0 waits for rank 1`.
fn waiting(call: &Involved, waits: &str) -> String {
    let who = named(&call.ranks);
    match call.arguments.direction {
        _ if call.arguments.awaited_in.is_none() => format!("{who} {} finished", by_number(&call.ranks, "has", "have")),
        Some(Direction::FromAny) => format!("{who} {waits} for any rank"),
        _ if call.peers.is_empty() => format!("{who} {waits}"),
        _ if call.peers == call.ranks => {
            format!("{who} {waits} for {}", by_number(&call.ranks, "itself", "each other"))
        }
        _ => format!("{who} {waits} for {}", named(&call.peers)),
    }
}

fn near_miss(send: &Involved, shared: Option<&Origin>) -> String {
    let with = send.arguments.tag.map_or(String::new(), |it| format!(" with {}", tag(it)));
    let other = send.arguments.communicator.as_ref().filter(|&origin| Some(origin) != shared);
    let on = other.map_or(String::new(), |origin| format!(" on {}", communicator(origin)));
    let what = if send.count > Some(1) { counted(send.count.unwrap_or(0), "message") } else { "a message".into() };
    let (who, whom) = (subject(&send.ranks), named(&send.peers));
    format!("{who} has sent {whom} {what}{with}{on} ({}), which no receive matches.", place(&send.site))
}

/// The one that all the calls are on. In a collective, ranks may have made it at different lines.
fn shared_communicator(mistake: &Mistake) -> Option<&Origin> {
    let mut origins = mistake.calls.iter().filter_map(|call| call.arguments.communicator.as_ref());
    let may_differ = matches!(mistake.kind, MistakeKind::Deadlock | MistakeKind::HiddenDeadlock);
    origins.next().filter(|&first| !may_differ || origins.all(|origin| origin == first))
}

pub fn communicator(origin: &Origin) -> String {
    match origin {
        Origin::World => "MPI_COMM_WORLD".into(),
        Origin::Own => "MPI_COMM_SELF".into(),
        Origin::Parent => "the communicator with the parents".into(),
        Origin::Made(site) => {
            let kinds = [("MPI_Win", Object::Window), ("MPI_File", Object::File)];
            let object =
                kinds.iter().find(|(prefix, _)| site.call.starts_with(prefix)).map_or(Object::Communicator, |it| it.1);
            format!("the {} from {}", noun(object), place(site))
        }
    }
}

fn data(data: &Data) -> String {
    let amount = match (data.count, data.name.as_deref()) {
        (Some(count), Some(name)) => format!("{count} {}", quoted(name)),
        (None, Some(name)) => quoted(name),
        (Some(count), None) => {
            let size = data.bytes.map_or(String::new(), |bytes| format!(" ({})", counted(bytes, "byte")));
            format!("{count} of a derived type{size}")
        }
        (None, None) => "a derived type".into(),
    };
    if data.is_total && data.count.is_some() { format!("{amount} in all") } else { amount }
}

fn tag(tag: Tag) -> String {
    match tag {
        Tag::Any => "any tag".into(),
        Tag::Is(tag) => format!("tag {tag}"),
    }
}

pub fn noun(object: Object) -> &'static str {
    match object {
        Object::Request => "request",
        Object::Communicator => "communicator",
        Object::Group => "group",
        Object::Datatype => "datatype",
        Object::Window => "window",
        Object::File => "file",
        Object::Operator => "operation",
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn place(site: &MpiSite) -> String {
    Some(quoted(&words::place(&site.frame)))
        .filter(|place| !place.is_empty())
        .unwrap_or_else(|| "an unknown place".into())
}

//! An analysis that must ask the nodes several questions in turn, each depending on the last reply.
//!
//! It is written as an `async` function, so that it reads from top to bottom. No runtime is involved: the job sends
//! each question as a query, and hands the reply back.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use rankrun_protocol::check::{Balance, Entry, Mistakes, Question, Reply, Scope, SiteKey};

pub struct Inquiry<T> {
    nodes: Nodes,
    analysis: Pin<Box<dyn Future<Output = T>>>,
}

pub enum Turn<T> {
    Ask(Question),
    Done(T),
}

/// What an analysis asks its questions of.
#[derive(Clone, Default)]
pub struct Nodes {
    question: Rc<Cell<Option<Question>>>,
    reply: Rc<Cell<Option<Reply>>>,
}

/// The entries that ranks have not settled among themselves.
pub struct Listing<K, V> {
    pub entries: BTreeMap<K, V>,
    /// What the others have proved on their way up.
    pub mistakes: Mistakes<SiteKey>,
    /// Whether all that is not listed agrees.
    pub is_complete: bool,
}

impl<T> Inquiry<T> {
    pub(super) fn new<F: Future<Output = T> + 'static>(analysis: impl FnOnce(Nodes) -> F) -> Self {
        let nodes = Nodes::default();
        Self { analysis: Box::pin(analysis(nodes.clone())), nodes }
    }

    /// Call it first with no reply, and then with the reply to each question, until it is done.
    pub fn advance(&mut self, reply: Option<Reply>) -> Turn<T> {
        self.nodes.reply.set(reply);
        match self.analysis.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => Turn::Done(result),
            Poll::Pending => Turn::Ask(self.nodes.question.take().expect("an analysis waits only for replies")),
        }
    }
}

impl Nodes {
    pub async fn ask(&self, question: Question) -> Reply {
        self.question.set(Some(question));
        std::future::poll_fn(|_| self.reply.take().map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Asks about ever smaller scopes, until their entries are few enough to list or `most` questions are used up.
    pub async fn list<K: Ord + Hash, V: Entry<K>>(
        &self,
        most: usize,
        question: impl Fn(Scope) -> Question,
        part: impl Fn(Reply) -> Balance<K, V>,
    ) -> Listing<K, V> {
        let (mut scopes, mut entries, mut mistakes) = (vec![Scope::default()], BTreeMap::new(), Mistakes::default());
        for _ in 0..most {
            let Some(scope) = scopes.pop() else { break };
            let mut reply = self.ask(question(scope)).await;
            mistakes.extend(std::mem::take(&mut reply.mistakes));
            let balance = part(reply);
            scopes.extend(balance.unbalanced());
            entries.extend(balance.entries);
        }
        Listing { entries, mistakes, is_complete: scopes.is_empty() }
    }
}

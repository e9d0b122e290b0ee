//! The epochs in which a rank may use a window.

use super::checker::Checker;
use super::groups;
use super::objects::{Kind, LISTED_TARGETS};
use super::records::{Checks, Incident, Operation};
use crate::calls::{Call, Form, Handle, Invocation};

/// Before a call that reads or writes another rank's window, since the library may end the job in it.
pub fn check_access(checks: &'static Checks, call: &Invocation) -> Option<()> {
    let blocking = call.call.blocking();
    let target = call.int(match blocking {
        Call::Get_accumulate => 6,
        Call::Compare_and_swap => 4,
        _ => 3,
    });
    let (target, window) = (u32::try_from(target).ok()?, call.handle(blocking.arity() - 1));
    let mut checker = checks.lock(call)?;
    if matches!(call.call, Call::Put | Call::Accumulate) {
        checker.watch_origin(call, window);
    }
    let epochs = &mut checker.own.objects.get(Kind::Window, window)?.epochs;
    let is_started = epochs.starts > 0 && epochs.started[target as usize / 64 % 2] >> (target % 64) & 1 == 1;
    if is_started || epochs.open > 0 || epochs.targets.contains(&(target + 1)) {
        return None;
    }
    if !epochs.is_fenced {
        checker.report(Incident::OUTSIDE_EPOCH, call.site.0, None);
    } else if call.call.form() == Form::Blocking {
        epochs.unfenced = call.site.0 + 1;
    }
    Some(())
}

/// Before a call that may complete the window's operations, after which their buffers are the program's again.
pub fn check_origins(checks: &'static Checks, call: &Invocation) -> Option<()> {
    use Call::*;
    let window = match call.call {
        Win_post | Win_start | Win_wait | Win_test | Win_lock | Win_lock_all | Win_sync => return None,
        Win_free => Kind::Window.behind(call, 0)?,
        other => call.handle(other.arity() - 1),
    };
    let mut checker = checks.lock(call)?;
    let watched = core::mem::take(&mut checker.own.objects.get(Kind::Window, window)?.epochs.watched);
    for index in watched.into_iter().filter_map(|entry| entry.checked_sub(1)) {
        checker.check_send(&checks.operations.at(index).get());
        checker.release(index);
    }
    Some(())
}

/// Before `MPI_Win_free`.
pub fn check_closed(checks: &'static Checks, call: &Invocation) -> Option<()> {
    let mut checker = checks.lock(call)?;
    let epochs = checker.own.objects.get(Kind::Window, Kind::Window.behind(call, 0)?)?.epochs;
    let is_open = epochs.open + epochs.starts + epochs.exposures > 0 || epochs.targets != [0; LISTED_TARGETS];
    let site = if is_open { epochs.opened_at } else { epochs.unfenced.checked_sub(1)? };
    checker.report(Incident::EPOCH_LEFT_OPEN, site, Some(call.site.0));
    Some(())
}

/// A call that may open or close an epoch has succeeded.
pub fn synchronized(checks: &'static Checks, call: &Invocation) -> Option<()> {
    use Call::*;
    let window = match call.call {
        // SAFETY: the call has written its flag there.
        Win_test if unsafe { *call.pointer::<i32>(1) } == 0 => return None,
        Win_test => 0,
        Win_flush | Win_flush_all | Win_flush_local | Win_flush_local_all | Win_sync => return None,
        other => other.arity() - 1,
    };
    let started = if call.call == Win_start { groups::in_window(call).unwrap_or([u64::MAX; 2]) } else { [0; 2] };
    let checker = checks.lock(call)?;
    let epochs = &mut checker.own.objects.get(Kind::Window, call.handle(window))?.epochs;
    if matches!(call.call, Win_lock | Win_lock_all | Win_start | Win_post) {
        epochs.opened_at = call.site.0;
    }
    let listed = |argument| u32::try_from(call.int(argument)).ok().map(|rank| rank + 1);
    match call.call {
        Win_fence => {
            let no_successor = call.abi.kind.pick(16384, 16, 16384);
            (epochs.is_fenced, epochs.unfenced) = (call.int(0) & no_successor == 0, 0);
        }
        Win_lock => match (listed(1)?, epochs.targets.iter_mut().find(|target| **target == 0)) {
            (target, Some(free)) => *free = target,
            (_, None) => epochs.open += 1,
        },
        Win_unlock => match listed(0).map(|ours| epochs.targets.iter_mut().find(|target| **target == ours))? {
            Some(target) => *target = 0,
            None => epochs.open = epochs.open.saturating_sub(1),
        },
        Win_lock_all => epochs.open += 1,
        Win_start => (epochs.starts, epochs.started) = (epochs.starts + 1, started),
        Win_complete => epochs.starts = epochs.starts.saturating_sub(1),
        Win_unlock_all => epochs.open = epochs.open.saturating_sub(1),
        Win_post => epochs.exposures += 1,
        _ => epochs.exposures = epochs.exposures.saturating_sub(1),
    }
    Some(())
}

impl Checker {
    /// Only the first few calls of each site are watched, since an epoch may hold millions.
    fn watch_origin(&mut self, call: &Invocation, window: Handle) -> Option<()> {
        let free = self.own.objects.get(Kind::Window, window)?.epochs.watched.iter().position(|&entry| entry == 0)?;
        let mut put = self.operation(Operation::OTHER);
        let index = self.sample(&mut put).then(|| self.own.operations.take())??;
        (put.buffer, put.amount) = (call.arguments[0] as u64, self.amount(call.count(1), call.handle(2)));
        put.serial = self.next_serial();
        self.watch_send(&mut put, true);
        self.checks.operations.put(index, put);
        self.own.objects.get(Kind::Window, window)?.epochs.watched[free] = index + 1;
        Some(())
    }
}

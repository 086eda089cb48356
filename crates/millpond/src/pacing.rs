//! Tells a group when to checkpoint and when to stop, from what this process has measured.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use millpond_log::lock;
use millpond_model::{Result, Settings, units::FOREVER};
use millpond_protocol::{
    message::{Answer, Request},
    ruling::{Question, Ruling},
};

use crate::{Store, access::unexpected, deadline::Deadline, replay};

/// A ruling covers the calls of about this long at most, since they may slow down.
const STRIDE_TIME_MAX: Duration = Duration::from_secs(2);

/// A question, and whether a process asks it alone.
type Topic = (Question, bool);
/// How often each has been asked.
pub(crate) type Calls = BTreeMap<Topic, u64>;

pub(crate) struct Pacing {
    opened: SystemTime,
    series: Mutex<BTreeMap<Topic, Series>>,
    deadline: Mutex<Option<Deadline>>,
}

#[derive(Default)]
struct Series {
    calls: u64,
    ruling: Ruling,
    /// The call that last needed a ruling, and when it had that.
    ruled: Option<(u64, Instant)>,
    meter: Meter,
}

/// What a stream's checkpoints cost.
#[derive(Clone, Default)]
pub(crate) struct Meter(Arc<Mutex<Costs>>);

#[derive(Default)]
struct Costs {
    /// The newest step's `write`, and the end of its last `put` or `commit`.
    span: Option<(Instant, Instant)>,
    waited: Duration,
    /// Of the steps before, each with half the weight of the next.
    earlier: Option<Duration>,
}

impl Costs {
    fn mean(&self) -> Option<Duration> {
        let newest = self.span.map(|(began, ended)| ended - began + self.waited)?;
        Some(self.earlier.map_or(newest, |earlier| (earlier + newest) / 2))
    }
}

impl Meter {
    pub fn note_progress(&self) {
        let _aside = replay::aside();
        lock(&self.0).span.iter_mut().for_each(|span| span.1 = Instant::now());
    }

    pub fn time<T>(&self, wait: impl FnOnce() -> T) -> T {
        let began = now();
        let result = wait();
        lock(&self.0).waited += now() - began;
        result
    }

    /// The time until the next checkpoint, and how much of that is not worth waiting for.
    fn left(&self, mtbf: Duration) -> (Duration, Duration) {
        let costs = lock(&self.0);
        let Some((cost, (_, ended))) = costs.mean().zip(costs.span) else { return Default::default() };
        let interval = best_interval(cost, mtbf);
        (interval.saturating_sub(ended.elapsed()), interval / 64)
    }
}

/// The library's clock readings are no events of a rank that logs its messages.
fn now() -> Instant {
    let _aside = replay::aside();
    Instant::now()
}

/// Daly's estimate of the time to compute between checkpoints with which a job loses least.
fn best_interval(cost: Duration, mtbf: Duration) -> Duration {
    let ratio = cost.div_duration_f64(2 * mtbf);
    if ratio >= 1.0 {
        return mtbf;
    }
    (2 * mtbf).mul_f64(ratio.sqrt() * (1.0 + ratio.sqrt() / 3.0 + ratio / 9.0)).saturating_sub(cost)
}

impl Pacing {
    /// It must not look for the replay layer: that takes the loader's lock, which a preloaded program may hold.
    pub fn new() -> Self {
        Self { opened: SystemTime::now(), series: Mutex::default(), deadline: Mutex::default() }
    }

    /// For a step that begins. `None` unless the program asks when this stream is due.
    pub fn begin_step(&self, stream: &str, alone: bool) -> Option<Meter> {
        let series = lock(&self.series);
        let is_ours =
            |topic: &Topic| matches!(topic, (Question::Due(name), own) if name == stream && *own == alone);
        let meter = series.iter().find(|(topic, _)| is_ours(topic))?.1.meter.clone();
        let (mut costs, now) = (lock(&meter.0), now());
        *costs = Costs { span: Some((now, now)), waited: Duration::ZERO, earlier: costs.mean() };
        drop(costs);
        Some(meter)
    }

    pub fn calls(&self) -> Calls {
        lock(&self.series).iter().map(|(topic, series)| (topic.clone(), series.calls)).collect()
    }

    /// Goes on from a rank's own checkpoint.
    pub fn jump(&self, calls: Calls) {
        let series = calls.into_iter().map(|(topic, calls)| (topic, Series { calls, ..Series::default() }));
        *lock(&self.series) = series.collect();
    }

    pub fn ask(&self, store: &Store, question: Question, name: std::fmt::Arguments) -> Result<bool> {
        store.check_open()?;
        let topic = (question, store.is_alone());
        let (call, known) = {
            let mut all = lock(&self.series);
            let series = match all.get_mut(&topic) {
                Some(series) => series,
                None => all.entry(topic.clone()).or_default(),
            };
            series.calls += 1;
            (series.calls - 1, series.ruling)
        };
        replay::logged(
            name,
            || if call < known.until { Ok(known.yes) } else { self.rule(store, topic, call) },
        )
    }

    fn rule(&self, store: &Store, topic: Topic, call: u64) -> Result<bool> {
        let mut ruling = self.offer(&store.access.host.site.settings, &topic, call);
        if store.size() > 1 && !topic.1 {
            ruling = match store.change(Request::Rule { question: topic.0.clone(), call, offer: ruling })? {
                Answer::Ruled(ruling) => ruling,
                other => return Err(unexpected(&other)),
            };
        }
        let mut all = lock(&self.series);
        let series = all.entry(topic).or_default();
        (series.ruling, series.ruled) = (ruling, Some((call, Instant::now())));
        Ok(ruling.yes)
    }

    fn offer(&self, settings: &Settings, topic: &Topic, call: u64) -> Ruling {
        let Some((ruled, meter)) = lock(&self.series).get(topic).map(|own| (own.ruled, own.meter.clone()))
        else {
            unreachable!("the call has been counted")
        };
        let pace =
            ruled.map(|(earlier, at)| at.elapsed().div_f64(call.saturating_sub(earlier).max(1) as f64));
        let next = pace.unwrap_or_default();
        let (left, slack, yes_until) = match topic.0 {
            Question::Due(_) => {
                let (left, slack) = meter.left(settings.mtbf());
                (left, slack.max(next / 2), call + 1)
            }
            // The next call would be too late.
            Question::Stop => {
                let mut deadline = lock(&self.deadline);
                let deadline = deadline.get_or_insert_with(|| Deadline::new(settings, self.opened));
                (deadline.left(next).unwrap_or(FOREVER), next, u64::MAX)
            }
        };
        if left <= slack {
            return Ruling { yes: true, until: yes_until };
        }
        let fitting = pace.map_or(1.0, |pace| (left / 2).min(STRIDE_TIME_MAX).div_duration_f64(pace));
        // A few calls say little about the pace.
        Ruling { yes: false, until: call + (fitting as u64).min(call.saturating_mul(4)).max(1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_interval_loses_noticeably_less() {
        for (cost, mtbf) in [(0.02, 86_400.0), (300.0, 86_400.0), (300.0, 900.0)] {
            // The expected time for each second of work, with failures that come at random.
            let slowdown = |interval: f64| mtbf / interval * ((interval + cost) / mtbf).exp_m1();
            let best =
                best_interval(Duration::from_secs_f64(cost), Duration::from_secs_f64(mtbf)).as_secs_f64();
            assert!([0.5, 0.95, 1.05, 2.0].iter().all(|factor| slowdown(best) < slowdown(best * factor)));
        }
        assert_eq!(best_interval(Duration::from_secs(9), Duration::from_secs(2)), Duration::from_secs(2));
    }
}

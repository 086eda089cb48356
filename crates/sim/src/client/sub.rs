//! A program's calls for a sub-transaction.

use millpond_model::{ErrorKind, Result};
use millpond_protocol::vote::Party;

use super::Writer;
use crate::{Probe, workload::Sub};

const TRIES_MAX: usize = 3;

impl Writer {
    /// Its failure is left for the step's outcome to show.
    pub(super) async fn write_sub(&self, sub: &Sub) -> Result<()> {
        let (client, name) = (&self.client, &sub.variable.name);
        for attempt in 0..if sub.retried { TRIES_MAX } else { 1 } {
            let party = if sub.by_count {
                Party::Count(sub.ranks.len() as u32)
            } else {
                Party::Ranks(sub.ranks.clone())
            };
            let draft = client
                .tell(client.with(|session| session.begin_sub(self.draft, name, party, sub.optional)))?;
            let own = Writer::new(client, draft, &self.plan, self.number);
            let outcome = own.try_sub(sub, attempt).await;
            client.with(|session| session.drop_handle(draft));
            own.forget();
            client.world().probe_if(attempt > 0 && outcome.is_ok(), Probe::SubRetried);
            match outcome {
                Err(error) if error.kind() == ErrorKind::Aborted => {
                    let heard = client.world().history().heard_sub_fail(self.plan.tag, sub, attempt);
                    client.world().check(heard);
                }
                outcome => return outcome,
            }
        }
        Ok(())
    }

    async fn try_sub(&self, sub: &Sub, attempt: usize) -> Result<()> {
        let (client, (attr, value)) = (&self.client, sub.attr_of(self.client.rank, attempt));
        client.tell(client.with(|session| session.set_attr(self.draft, &attr, Some(value))))?;
        self.put_own(&sub.variable, attempt).await?;
        client.tell(client.with(|session| match (sub.spoiler, attempt) {
            (Some(rank), 0) if rank == client.rank => session.abort(self.draft, "as planned"),
            _ => session.commit(self.draft),
        }))?;
        if !sub.retried {
            return Ok(());
        }
        client.tell(client.wait("a sub-transaction", |session| session.poll_outcome(self.draft)).await)
    }
}

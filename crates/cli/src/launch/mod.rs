//! Starts servers as processes of their own, here or on other hosts, for `up` and `run`.

mod child;
pub mod folder;
pub mod hosts;
pub mod local;
pub mod plan;
mod remote;
pub mod slurm;
pub mod station;
pub mod way;

use std::ffi::OsString;

use millpond::{
    Result,
    admin::{self, ServerStatus},
};

use self::{folder::Folder, local::Local, plan::Plan, remote::Remote};
use crate::{
    args::{Launcher, Servers, Sharing, Target},
    output,
};

/// The servers that this command starts.
pub struct Crew<'a> {
    store: &'a Target,
    count: u32,
    local: Local<'a>,
    remote: Option<(Remote<'a>, Folder)>,
}

impl<'a> Crew<'a> {
    pub fn new(
        store: &'a Target,
        (servers, sharing): (&Servers, &Sharing),
        launcher: Launcher,
        this_command: &'a [OsString],
    ) -> Result<Self> {
        let plan = Plan::new(servers, sharing)?;
        let count = plan.as_ref().map_or(servers.count.unwrap_or(1), |plan| plan.serving.values().sum());
        let remote = plan.map(|plan| {
            let folder = Folder::new(&store.dir)?;
            Ok((Remote::new(store, plan, folder.path().into(), this_command), folder))
        });
        Ok(Self {
            store,
            count,
            local: Local::new(store, launcher, this_command),
            remote: remote.transpose()?,
        })
    }

    /// How many servers are wanted.
    pub fn count(&self) -> usize {
        self.count as usize
    }

    pub fn plan(&self) -> Option<(&Plan, &Folder)> {
        self.remote.as_ref().map(|(remote, folder)| (&remote.plan, folder))
    }

    /// False while the servers are someone else's.
    pub fn has_servers(&self) -> bool {
        self.local.len() > 0 || self.remote.as_ref().is_some_and(|(remote, _)| remote.is_used())
    }

    pub fn start(&mut self) -> Result<()> {
        match &mut self.remote {
            Some((remote, _)) => remote.start()?,
            None if self.local.start(self.count)? => {}
            None => return Ok(()),
        }
        admin::await_steady(&self.store.dir, self.store.settings())?;
        let servers = running(self.store).len();
        if let Some(copies) = self.store.settings().copies.filter(|&copies| copies as usize > servers) {
            let servers = output::count(servers, "server");
            output::note(format_args!("warning: with {servers} there are fewer than {copies} copies"));
        }
        Ok(())
    }

    pub fn has_lost_server(&mut self) -> bool {
        self.local.has_ended_server()
            || self
                .remote
                .as_ref()
                .is_some_and(|(remote, _)| remote.is_used() && !remote.unreached().is_empty())
    }

    /// Gives each buffer that is left a server again, and goes on without the nodes that are lost.
    pub fn mend(&mut self) -> Result<()> {
        self.remote.iter_mut().try_for_each(|(remote, _)| remote.mend())?;
        let (ended, is_deserted) = (!self.local.reap().is_empty(), running(self.store).is_empty());
        if (ended || is_deserted) && self.local.start(is_deserted.into())? {
            admin::await_steady(&self.store.dir, self.store.settings())?;
        }
        admin::recover(&self.store.dir, self.store.settings())
    }

    /// Drains, and stops our servers. False if one has reported a failure.
    pub fn stop(&mut self) -> Result<bool> {
        let remote = self.remote.as_mut().map(|(remote, _)| remote).filter(|remote| remote.is_used());
        let own = self.local.len()
            + remote.as_ref().map_or(0, |remote| remote.plan.serving.values().sum::<u32>() as usize);
        // All at once, or the first to go would hand its records to the others. They report what fails.
        if own > 1 && running(self.store).len() <= own {
            let _ = admin::stop(&self.store.dir, self.store.settings());
        }
        Ok(remote.is_none_or(Remote::stop) & self.local.stop()?)
    }
}

pub fn up(store: &Target, servers: &Servers, this_command: &[OsString]) -> Result<()> {
    let before: Vec<_> = running(store).into_iter().map(|server| server.id).collect();
    let mut crew = Crew::new(store, (servers, &Sharing::default()), Launcher::Up, this_command)?;
    crew.start()?;
    let (dir, servers) = (store.dir.display(), running(store));
    let is_new = crew.local.len() > 0
        || (crew.remote.is_some() && servers.iter().any(|server| !before.contains(&server.id)));
    let list = |name: fn(&ServerStatus) -> String| servers.iter().map(name).collect::<Vec<_>>().join(", ");
    let who = match crew.remote {
        Some((remote, _folder)) => remote.detach().map(|()| list(|server| server.node.clone()))?,
        None if servers.len() == 1 => format!("process {}", servers[0].pid),
        None => format!("processes {}", list(|server| server.pid.to_string())),
    };
    output::print(match (is_new, servers.iter().all(|server| server.embedded)) {
        (true, _) => format!("{dir} is up, served by {who}"),
        (false, false) => format!("{dir} is already up, served by {who}"),
        (false, true) => {
            format!(
                "{dir} is already up, but only until its writers close: its servers are embedded in {who}"
            )
        }
    })
}

pub fn running(store: &Target) -> Vec<ServerStatus> {
    store.servers().into_iter().filter(ServerStatus::is_reached).collect()
}

/// Without the number that tells a host's servers apart.
fn node_of(server: &ServerStatus) -> &str {
    server
        .node
        .rsplit_once('#')
        .filter(|(_, slot)| slot.parse::<u32>().is_ok())
        .map_or(&server.node, |(node, _)| node)
}

fn node_of_this_process(store: &Target) -> String {
    admin::supervising::node(&store.full_settings())
}

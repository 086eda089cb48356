//! Following a stream.

use std::ffi::c_int;

use millpond::{Follow, Follower, Result, Step};
use millpond_model::units;

use crate::{
    args::{Out, Text, given},
    options,
    status::guard,
    stream::StreamHandle,
};

fn parse(text: &Text) -> Result<Follow> {
    options::pairs(text)?.iter().try_fold(Follow::new(), |follow, (key, value)| {
        Ok(match (key.as_str(), value.as_str()) {
            // What `millpond_resume` gives when there is no step.
            ("after", "-1") => follow,
            ("after", _) => follow.after(options::integer(key, value)?),
            ("name", _) => follow.name(value),
            ("skip", _) => follow.skip(options::boolean(key, value)?),
            ("until", _) => follow.until_finish(options::until_finish(value)?),
            ("timeout", _) => follow.timeout(units::parse_duration(value)?),
            _ => return Err(options::unknown(key, "follow", &["after", "name", "skip", "until", "timeout"])),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_follow(
    stream: Option<&StreamHandle>,
    options: Text,
    follower: Out<*mut Follower>,
) -> c_int {
    guard(|| {
        let out = follower.cleared("follower")?;
        out.set_handle(given(stream, "stream")?.stream.follow(&parse(&options)?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_next(follower: Option<&Follower>, step: Out<*mut Step>) -> c_int {
    guard(|| {
        let out = step.cleared("step")?;
        if let Some(step) = given(follower, "follower")?.next_step()? {
            out.set_handle(step);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_follower_close(follower: Option<Box<Follower>>) -> c_int {
    guard(|| {
        if let Some(follower) = follower {
            follower.close();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_unfollow(stream: Option<&StreamHandle>, name: Text) -> c_int {
    guard(|| given(stream, "stream")?.stream.unfollow(name.get("name")?))
}

//! What the worker gives up before it reads any traffic.

use anyhow::Result;
use nix::unistd::User;
use rustix::process::DumpableBehavior;

use crate::sys::Credentials;

/// The id of `nobody`, for a host that has no such name.
const OVERFLOW_ID: u32 = 65534;

pub fn drop_privilege() -> Result<()> {
    // The terminal's signals are for the supervisor, which stops us in good order.
    crate::process::detach(c"mcpward-worker")?;
    let account = ["mcpward", "nobody"]
        .into_iter()
        .find_map(|name| User::from_name(name).ok()?.filter(|user| !user.uid.is_root()));
    let (uid, gid) =
        account.map_or((OVERFLOW_ID.into(), OVERFLOW_ID.into()), |user| (user.uid, user.gid));
    Credentials { uid, gid, groups: Vec::new() }.assume()?;
    // A change of user keeps the capabilities of a process that was not root.
    let none = rustix::thread::CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    rustix::thread::set_no_new_privs(true)?;
    // Other processes of the same account must not read the traffic out of our memory.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

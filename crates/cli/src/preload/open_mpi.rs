//! Open MPI's `mpirun` passes to other hosts only the variables that it is told of. `srun` and MPICH pass all.

use std::{collections::BTreeSet, env, ffi::OsString};

use super::{Variables, extended};

/// Open MPI 4 refuses this list together with `-x`, so it is extended only if the user has it already.
const USER_LIST: &str = "OMPI_MCA_mca_base_env_list";
const SEPARATOR: &str = "OMPI_MCA_mca_base_env_list_delimiter";
/// Where Open MPI 4 keeps the `-x` lines of a `--tune` file, which do go with `-x`.
const TUNED_LIST: &str = "OMPI_MCA_mca_base_env_list_internal";
/// Open MPI 5's patterns.
const PMIX_LIST: &str = "PMIX_MCA_pmdl_ompi_include_envars";
const PMIX_DEFAULT: &str = "OMPI_*";

/// The variables that make `mpirun` forward `ours`, and Millpond's that this process has inherited.
pub fn forwarding(ours: &Variables) -> Variables {
    let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let is_plain = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let inherited = inherited.filter(|name| name.starts_with("MILLPOND_") && is_plain(name));
    let mut names: BTreeSet<_> = inherited.chain(ours.keys().cloned()).collect();
    names.insert("MILLPOND_ATTEMPT".into());
    // Another host is another node.
    names.remove("MILLPOND_NODE");
    let names = Vec::from_iter(names);
    let entry = |list: &str, before: Option<OsString>, separator: &str| {
        (list.to_owned(), extended(before, separator, names.join(separator).as_ref()))
    };
    let list = if env::var_os(USER_LIST).is_some() { USER_LIST } else { TUNED_LIST };
    let separator = env::var(SEPARATOR).unwrap_or(";".into());
    Variables::from([
        entry(list, env::var_os(list), &separator),
        entry(PMIX_LIST, env::var_os(PMIX_LIST).or(Some(PMIX_DEFAULT.into())), ","),
    ])
}

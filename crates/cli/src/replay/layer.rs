//! The library that replaces MPI's calls. It must be compiled against the user's own MPI.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use millpond::{Error, Result};
use millpond_model::{bail, error};
use xxhash_rust::xxh3::Xxh3;

use crate::{
    output,
    preload::{library, linking::locate},
};

const LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];
const FLAGS: [&str; 5] = ["-std=gnu11", "-O2", "-fPIC", "-shared", "-fvisibility=hidden"];

pub fn is_launcher(word: &Path) -> bool {
    let name = word.file_name().unwrap_or_default().as_encoded_bytes();
    LAUNCHERS.iter().any(|launcher| name.starts_with(launcher.as_bytes()))
}

/// The one that is given, or that belongs to the command's launcher, or else to the launcher on the `PATH`.
pub fn compiler(given: Option<&Path>, command: &[OsString]) -> Result<PathBuf> {
    if let Some(given) = given {
        return locate(given).ok_or_else(|| error!(NotFound, "there is no program {}", given.display()));
    }
    let named = command.iter().map(Path::new).filter(|word| is_launcher(word)).find_map(locate);
    let found = match (&named, named.clone().or_else(|| locate("mpirun".as_ref()))) {
        (Some(_), Some(launcher)) => beside(&launcher),
        (_, launcher) => launcher.and_then(|launcher| beside(&launcher)).or_else(|| locate("mpicc".as_ref())),
    };
    found.ok_or_else(|| {
        let whose = named.map_or("on the PATH".into(), |launcher| format!("beside {}", launcher.display()));
        error!(NotFound, "--log-messages needs the MPI's C compiler, and there is no mpicc {whose}")
            .advise("install the MPI's development files, or give --mpicc")
    })
}

/// Debian has several MPIs in one folder, and tells them apart by a suffix.
fn beside(launcher: &Path) -> Option<PathBuf> {
    let real = launcher.canonicalize().ok()?;
    let suffixed =
        if real.extension().is_some_and(|it| it == "hydra") { "mpicc.mpich" } else { "mpicc.openmpi" };
    let places = [&real, launcher].map(|path| [path.with_file_name(suffixed), path.with_file_name("mpicc")]);
    places.into_iter().flatten().find(|path| path.is_file())
}

struct Recipe<'a> {
    compiler: &'a Path,
    sources: Vec<PathBuf>,
    /// Of a folder that holds the result, which differs for each MPI and each version of the sources.
    name: String,
}

impl<'a> Recipe<'a> {
    fn new(compiler: &'a Path) -> Result<Self> {
        let folder = library::find_among("the MPI layer's source", &["mpi", "../share/millpond/mpi"])?;
        let failed = |cause| Error::io(format_args!("cannot read {}", folder.display()), cause);
        let mut sources: Vec<_> =
            fs::read_dir(&folder).map_err(failed)?.flatten().map(|it| it.path()).collect();
        sources.sort();
        let mut hash = Xxh3::new();
        for source in &sources {
            hash.update(&fs::read(source).map_err(failed)?);
        }
        hash.update(&run(Command::new(compiler).arg("-show"))?.stdout);
        hash.update(compiler.canonicalize().unwrap_or_default().as_os_str().as_encoded_bytes());
        sources.retain(|source| source.extension().is_some_and(|it| it == "c"));
        Ok(Self { compiler, sources, name: format!("mpi-{:016x}", hash.digest()) })
    }

    fn build(&self, parent: &Path) -> Result<PathBuf> {
        let folder = parent.join(&self.name);
        let (layer, draft) =
            (folder.join(library::MPI), folder.join(format!("draft-{:x}", millpond::nonce())));
        let failed = |cause| Error::io(format_args!("cannot write to {}", folder.display()), cause);
        fs::create_dir_all(&folder).map_err(failed)?;
        let mut command = Command::new(self.compiler);
        command.args(FLAGS).arg("-o").arg(&draft).args(&self.sources).args(["-ldl", "-pthread"]);
        // Not every wrapper tells the loader where its library is.
        let lib =
            self.compiler.canonicalize().ok().and_then(|path| Some(path.parent()?.with_file_name("lib")));
        if let Some(lib) = lib.filter(|lib| lib.join("libmpi.so").exists()) {
            command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(lib);
        }
        let first = run(&mut command)?;
        // A wrapper from a package may name a compiler that is not installed.
        if !first.status.success()
            && !run(command.env("OMPI_CC", "cc").env("MPICH_CC", "cc"))?.status.success()
        {
            output::relay(&first.stderr);
            bail!(
                Invalid,
                "{} cannot compile the MPI layer, which is for Open MPI and MPICH",
                self.compiler.display()
            );
        }
        fs::rename(&draft, &layer).map_err(failed).map(|()| layer)
    }
}

fn run(command: &mut Command) -> Result<Output> {
    command
        .output()
        .map_err(|cause| Error::io(format_args!("cannot run {}", command.get_program().display()), cause))
}

/// From the installation, or else from the user's cache.
pub fn find_or_build(compiler: &Path) -> Result<PathBuf> {
    let recipe = Recipe::new(compiler)?;
    let installed = format!("../lib/millpond/{}/{}", recipe.name, library::MPI);
    if let Ok(layer) = library::find_among("", &[&installed]) {
        return Ok(layer);
    }
    let cache = library::cache()
        .ok_or_else(|| error!(NotFound, "there is no home for the MPI layer; set XDG_CACHE_HOME"))?;
    let layer = cache.join(&recipe.name).join(library::MPI);
    if layer.is_file() {
        return Ok(layer);
    }
    output::note(format_args!("compiling the MPI layer with {}, which is done once", compiler.display()));
    recipe.build(&cache).map_err(|error| error.advise("XDG_CACHE_HOME names the folder for it"))
}

/// For `make install`.
pub fn install(compiler: &Path, folder: &Path) -> Result<()> {
    Recipe::new(&self::compiler(Some(compiler), &[])?)?.build(folder).map(drop)
}

#!/bin/sh
# `make dist`: writes FOLDER/millpond-VERSION.tar.gz, of the tracked files as they are now and every crate they need.
set -eu

if [ ! -e .git ]; then
    echo "make dist: git lists the files for the archive, and this is no clone" >&2
    exit 1
fi
if ! command -v "$CARGO" >/dev/null; then
    echo "make dist: cargo fetches the crates, and there is no program $CARGO; install Rust first" >&2
    exit 1
fi

name=millpond-$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM
mkdir -p "$1" "$work/$name/.cargo"

git ls-files -z >"$work/files"
xargs -0 cp --parents --no-dereference --target-directory="$work/$name" <"$work/files"
"$CARGO" vendor --locked --quiet --respect-source-config --versioned-dirs "$work/$name/vendor" >/dev/null
cat >"$work/$name/.cargo/config.toml" <<END
[source.crates-io]
replace-with = "vendored"

[source.vendored]
directory = "vendor"
END

# The same files give the same bytes, whoever packs them and whenever.
tar --create --file="$work/$name.tar" --directory="$work" --format=gnu --sort=name --owner=0 --group=0 \
    --numeric-owner --mode=u+w,go-w,a+rX --mtime="@${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}" "$name"
gzip --no-name "$work/$name.tar"
mv "$work/$name.tar.gz" "$1/"
cd "$1"
sha256sum "$name.tar.gz" | tee "$name.tar.gz.sha256"

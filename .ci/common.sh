# shellcheck shell=bash
# What `.ci/run` and `.ci/full` share: the cache, the tools, and the way to run tests. It is sourced from the top folder.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/machinist
export PATH=$cache/linters/bin:$cache/prometheus/usr/bin:$PATH

export CARGO_TARGET_DIR=$cache/ci-target
# Our own crates are compiled from nothing each time, so incremental state would be written in vain.
export CARGO_INCREMENTAL=0
# A failing test says what it waited for, and a backtrace would bury that. Without one, no debug information is needed.
export RUST_BACKTRACE=0 CARGO_PROFILE_DEV_DEBUG=false
# A test spends much of its time waiting.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-4}
# Either would have a test rewrite the file that it is meant to check.
unset UPDATE_CRDS
export INSTA_UPDATE=no

# Cargo never deletes the dependencies of an older lock file or compiler.
largest_cache_mib=8192

step() { printf '\n== %d:%02d %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# Installs those of the Debian packages that are missing.
install_packages() {
  local package missing=()
  for package; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Takes the cache for this run alone, and leaves only other people's crates in it.
#
# Cargo knows a dependency by its checksum, but our own sources only by their modification times. It would take a
# checkout that is older than the cache for one that it had already built.
claim_cache() {
  mkdir -p "$cache"
  exec 8>"$cache/ci.lock"
  flock --nonblock 8 || { echo "Waiting for another run that uses $cache" && flock 8; }
  if [[ -d $CARGO_TARGET_DIR ]] && (($(du -sm "$CARGO_TARGET_DIR" | cut -f1) > largest_cache_mib)); then
    rm -rf "$CARGO_TARGET_DIR"
  fi
  cargo clean --locked --quiet --workspace
}

# Runs the ignored end-to-end tests that the filters pick. A filter that picks none is a failure.
run_ignored() {
  local e2e=(cargo test --locked --test e2e -- --ignored --skip record::) filter listed
  listed=$("${e2e[@]}" --list)
  for filter; do
    grep -qF -- "$filter" <<<"$listed" || { echo "no ignored test is named $filter" >&2 && return 1; }
  done
  "${e2e[@]}" "$@"
}

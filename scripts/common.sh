# shellcheck shell=bash
# Functions that the scripts share. Source this file after setting `root` to the checkout's directory.

: "${root:?}"
# shellcheck disable=SC2034 # read by the scripts that source this file
cache=${SUREBUS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/surebus}
[[ $cache == /* ]] || cache=$PWD/$cache

log_message() { printf '%s\n' "$*" >&2; }

exit_with_error() {
    log_message "error: $*"
    exit 1
}

# require_program PROGRAM HINT: exits with an error that includes HINT, unless PROGRAM is on PATH.
require_program() { command -v "$1" >/dev/null || exit_with_error "$1 is not on PATH: $2"; }

list_servers() {
    local file
    for file in "$root"/scripts/servers/*.sh; do basename "$file" .sh; done
}

# get_url_variable_name rabbitmq -> SUREBUS_TEST_RABBITMQ
get_url_variable_name() { printf 'SUREBUS_TEST_%s\n' "$1" | tr '[:lower:]' '[:upper:]'; }

# Prints COUNT free loopback ports, one per line. They are below the kernel's ephemeral range, so that
# no outgoing connection takes one first, and outside the range that the Rust fixture uses.
find_free_ports() {
    require_program python3 "install Python 3.15"
    python3 - "$1" <<'PYTHON'
import random, socket, sys

remaining_count = int(sys.argv[1])
for port in random.sample(range(28000, 32000), 4000):
    with socket.socket() as test_socket:
        try:
            test_socket.bind(("127.0.0.1", port))
        except OSError:
            continue
    print(port)
    remaining_count -= 1
    if not remaining_count:
        sys.exit()
sys.exit("no free port from 28000 to 31999")
PYTHON
}

# install_conda_package PREFIX PACKAGE VERSION
install_conda_package() {
    compgen -G "$1/conda-meta/$2-$3-*.json" >/dev/null && return
    require_program micromamba "it installs $2 from conda-forge; install it from your package manager"
    log_message "installing $2 $3"
    rm -rf "$1"
    micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
        "$2=$3" >&2
}

use_go() {
    require_program go "it builds one peer of the benchmarks; install Go 1.27"
    export CGO_ENABLED=0
}

# use_native_servers SERVER…: runs the servers until this script exits. They have a separate state directory,
# so the servers of `scripts/brokers up` are not affected.
use_native_servers() {
    local exports
    mkdir -p "$cache"
    state=$(mktemp -d "$cache/test.XXXXXX")
    trap 'SUREBUS_STATE=$state "$root/scripts/brokers" down && rm -rf "$state"' EXIT
    exports=$(SUREBUS_STATE=$state "$root/scripts/brokers" up "$@")
    eval "$exports"
}

# use_servers SERVER…: like use_native_servers, for the servers whose SUREBUS_TEST_* variable is not set.
use_servers() {
    local server name missing=()
    for server; do
        name=$(get_url_variable_name "$server")
        [[ -n ${!name-} ]] || missing+=("$server")
    done
    ((${#missing[@]} == 0)) || use_native_servers "${missing[@]}"
}

# shellcheck shell=bash
# Sourced by the other scripts: moves to the project's root, and installs what they lack.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

fail() {
    echo "error: $*" >&2
    exit 1
}

has() { command -v "$1" >/dev/null; }

# apt_install PACKAGE...: installs those that are missing, and says so first.
apt_install() {
    local package missing=() as_root=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        has sudo || fail "as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    echo "Installing with apt-get: ${missing[*]}" >&2
    # Scripts that run side by side take turns, where apt would fail.
    flock /var/lib/apt "${as_root[@]}" apt-get update -qq
    flock /var/lib/apt "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_java() {
    "${JAVA_HOME:+$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 && return
    if has apt-get; then
        apt_install default-jre-headless
    elif has brew; then
        brew_install openjdk
    else
        fail "Java is missing; install Java 11 or later, or set JAVA_HOME"
    fi
}

brew_install() {
    brew list "$1" >/dev/null 2>&1 && return
    echo "Installing with Homebrew: $1" >&2
    brew install "$1"
}

need_zookeeper() {
    need_java
    if [[ -n ${ZOOKEEPER_HOME:-} ]]; then
        return
    elif has apt-get; then
        apt_install zookeeper
    elif has brew; then
        brew_install zookeeper
    else
        fail "ZooKeeper is missing; unpack a -bin release from zookeeper.apache.org, and set ZOOKEEPER_HOME to it"
    fi
}

# Debian's grpcio 1.51 fails a streaming call at about one GOAWAY in 3,000, even from its own server. So the client that
# must fail no call is a current one. A current websockets comes with it, since that is stricter than Debian's, and
# so do the clients of the databases, since Debian's redis-py has no RESP3. kazoo is a peer of our Python module.
need_grpcio() {
    local folder=${CARGO_TARGET_DIR:-target}/grpcio
    "$folder/bin/python" -c 'import grpc, websockets, psycopg, asyncpg, redis, kazoo' 2>/dev/null && return
    apt_install python3-venv
    /usr/bin/python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check grpcio==1.86.1 websockets==15.0.1 \
        'psycopg[binary]==3.3.11' asyncpg==0.32.0 redis==8.2.1 kazoo==2.11.0
}

need_curator() {
    has javac || apt_install default-jdk-headless
    apt_install libzookeeper-java libcurator-recipes-java libcurator-discovery-java
}

# Starts a container with systemd, ZooKeeper, Redis and no network, and with tests/systemd as /root/tests. Sets `host` to
# its id. It is removed when the script ends.
start_systemd_host() {
    local image
    docker info >/dev/null 2>&1 || fail "no Docker engine answers"
    image=$(docker build --quiet --tag zklb-test-systemd ${DEBIAN_IMAGE:+--build-arg DEBIAN_IMAGE} tests/systemd)
    # systemd needs SYS_ADMIN, and no AppArmor profile, to mount its cgroups and the unit's sandbox.
    host=$(docker run --detach --network none --cgroupns private --tmpfs /run \
        --cap-add SYS_ADMIN --security-opt apparmor=unconfined "$image")
    trap 'docker rm --force "$host" >/dev/null' EXIT
    docker cp --quiet tests/systemd "$host:/root/tests"
}

# in_simulation ARGUMENT...: runs cargo in the simulation's workspace. RUSTFLAGS would replace its own flags.
in_simulation() (
    [[ -z ${CARGO_TARGET_DIR:-} ]] || CARGO_TARGET_DIR=$(mkdir -p "$CARGO_TARGET_DIR" && cd "$CARGO_TARGET_DIR" && pwd)/sim
    cd tests/sim && exec env -u RUSTFLAGS -u CARGO_ENCODED_RUSTFLAGS cargo "$@"
)

# gently COMMAND...: runs it, or a function of this file, on what the rest leaves of the CPU.
gently() {
    local session=()
    # Where Linux weighs whole sessions, `nice` counts only within one.
    [[ -e /proc/self/autogroup ]] && session=(setsid --wait)
    ${session[@]+"${session[@]}"} nice -n 19 bash -c \
        'source scripts/prerequisites.sh; echo 19 2>/dev/null >/proc/self/autogroup; "$@"' gently "$@"
}

has cargo || fail "Rust is missing; install it from https://rustup.rs"

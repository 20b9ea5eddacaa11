# Set-up on Debian or Ubuntu, for the scripts in this directory. Each step is idempotent.

# install_packages PACKAGE...
install_packages() {
    local package missing=() as_root=()
    for package in "$@"; do
        if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
            missing+=("$package")
        fi
    done
    if ((${#missing[@]})); then
        echo "Installing ${missing[*]}"
        ((EUID == 0)) || as_root=(sudo)
        "${as_root[@]}" apt-get update -qq
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
    fi
}

# set_up_environment [EXTRAS]: installs this checkout into .venv, and activates it.
set_up_environment() {
    install_packages build-essential ca-certificates cmake python3 python3-venv
    # uv installs PyTorch much faster than pip does, and fetches Python if the system's is too old.
    local uv=build/uv/bin/uv
    if [[ ! -x $uv ]]; then
        python3 -m venv build/uv
        build/uv/bin/pip install --quiet --disable-pip-version-check uv
    fi
    export SSL_CERT_FILE=${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}
    [[ -x .venv/bin/python ]] || $uv venv --quiet --python '>=3.11' .venv
    echo "Installing kernelmill${1:-} into .venv"
    $uv pip install --quiet --python .venv --editable ".${1:-}"
    export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
}

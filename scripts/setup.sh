# Sourced by the other scripts: `set_up REQUIREMENTS` builds Tender and a Python environment in .tools/.

set_up() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    local stamp=".tools/python/installed-$(cat "$1" requirements.txt | cksum | cut -d' ' -f1)"
    if [ ! -x .tools/python/bin/python ]; then
        # A PyTorch that is installed already is used, since a new one is gigabytes.
        python3 -m venv --system-site-packages .tools/python
    fi
    if [ ! -e "$stamp" ]; then
        echo "Installing the Python packages in $1" >&2
        .tools/python/bin/python -m pip install --quiet --disable-pip-version-check -r "$1"
        touch "$stamp"
    fi
    cargo build --release --locked
    local built="${CARGO_TARGET_DIR:-$PWD/target}/release"
    # What a wheel would hold, without building the dependencies a second time for it.
    ln -sf "$built/libtender_native.so" python/tender/_native.abi3.so
    export PATH="$built:$PWD/.tools/python/bin:$PWD/.tools/servers/bin:$PWD/.tools/node_modules/.bin:$PATH"
    export HF_HUB_DISABLE_TELEMETRY=1 AWS_EC2_METADATA_DISABLED=true
}

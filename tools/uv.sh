#!/bin/sh
# Runs uv with the given arguments. If uv is not on the PATH, it is first installed in .uv/.
set -eu

if ! command -v uv >/dev/null; then
    uv_directory="$PWD/.uv"
    if [ ! -x "$uv_directory/bin/uv" ]; then
        # Inside the checkout, .python-version would make pyenv's python3 require that version.
        (cd / && "${PYTHON:-python3}" -m venv "$uv_directory")
        "$uv_directory/bin/pip" install --quiet uv
    fi
    PATH="$PATH:$uv_directory/bin"
fi

# pyenv's shims hide its inactive interpreters, which uv would otherwise download again.
for directory in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin; do
    PATH="$PATH:$directory"
done

exec uv "$@"

#!/usr/bin/env bash
# Usage: get_googletest.sh PREFIX
# Builds GoogleTest into PREFIX unless it is there already or the system has it. Needs no root.
set -euo pipefail
prefix=$1

# A cross-compiler sees the system's headers too, but cannot link its library.
if [ -d "$prefix" ] || echo 'int main() {}' | "${CXX:-c++}" -x c++ - -lgtest -o /dev/null 2>/dev/null; then
  exit 0
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

if command -v apt-get >/dev/null; then
  # The distribution's source package comes from the mirror that this machine already uses.
  mkdir -p lists/partial
  apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update || echo "Some package lists could not be updated." >&2
  "${apt[@]}" download googletest
  dpkg-deb --extract googletest_*.deb .
  source=usr/src/googletest
else
  python3 -c 'import sys, urllib.request as r; r.urlretrieve(sys.argv[1], "googletest.tar.gz")' \
    https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
  echo "8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7  googletest.tar.gz" | sha256sum --check
  tar -xf googletest.tar.gz
  source=googletest-1.14.0
fi

cmake -S "$source" -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_POLICY_VERSION_MINIMUM=3.10 \
  -DCMAKE_INSTALL_LIBDIR=lib
cmake --build build
cmake --install build --prefix installed >/dev/null
mkdir -p "$(dirname "$prefix")"
mv installed "$prefix"

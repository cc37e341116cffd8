#!/usr/bin/env bash
# Usage: build.sh BUILD_FOLDER
# Makes BUILD_FOLDER/ballast_VERSION_ARCH.deb from a finished build, and prints its path.
set -euo pipefail
umask 022

build=$(realpath "$1")
here=$(dirname "$(realpath "$0")")
version=$("$build/bin/ballast" --version)
version=${version#* }

# The dpkg tools expect a source package's layout.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
root=debian/ballast doc=debian/ballast/usr/share/doc/ballast
install -D -m644 "$here/control" debian/control
cat >debian/changelog <<END
ballast ($version) unstable; urgency=medium

  * Ballast $version. CHANGELOG.md lists the changes.

 -- $(sed -n 's/^Maintainer: //p' debian/control)  $(date -R -r "$here/../../CHANGELOG.md")
END

DESTDIR=$work/$root cmake --install "$build" --prefix /usr --strip >/dev/null
mv $root/usr/share/zsh/{site-functions,vendor-completions}
install -D -m644 -t $root/lib/systemd/system "$here/ballast.service"
install -D -m600 "$here/ballast.default" $root/etc/default/ballast
install -m644 -t $doc "$here/copyright" "$here/../../CHANGELOG.md" debian/changelog
gzip -9n $doc/changelog $root/usr/share/man/man1/*
install -D -t $root/DEBIAN "$here"/{postinst,prerm,postrm}
echo /etc/default/ballast >$root/DEBIAN/conffiles
(cd $root && find lib usr -type f -exec md5sum {} + | sort -k2 >DEBIAN/md5sums)

# Only the programs count: the CUDA back end is loaded where its libraries are, and passed over elsewhere.
dpkg-shlibdeps --warnings=0 $root/usr/bin/*
dpkg-gencontrol -P$root
package=$build/ballast_${version}_$(dpkg --print-architecture).deb
dpkg-deb --root-owner-group --build $root "$package" >/dev/null
echo "$package"

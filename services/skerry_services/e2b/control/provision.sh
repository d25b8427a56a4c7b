# shellcheck shell=sh
# Gives an image what E2B's SDKs expect of a sandbox.
missing=
for pair in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
    command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
add() {
    if command -v apt-get >/dev/null; then
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq \
            --no-install-recommends -o Dpkg::Use-Pty=0 ca-certificates "$@" >/dev/null
    else
        apk add --no-cache "$@"
    fi
}
# shellcheck disable=SC2086
[ -z "$missing" ] || add $missing || echo "could not install:$missing"
[ -x /bin/bash ] || { echo "the image has no /bin/bash, which runs every command"; exit 1; }
id user >/dev/null 2>&1 || useradd -m -s /bin/bash user || adduser -D -s /bin/bash user || exit
mkdir -p /etc/sudoers.d /code && chmod 1777 /code || exit
echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user || exit

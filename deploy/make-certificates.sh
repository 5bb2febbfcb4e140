#!/bin/sh
set -eu
case ${1:--} in -*)
  cat >&2 <<USAGE
Usage: $0 FOLDER [NAMESPACE [CLUSTER_DOMAIN]]

Makes FOLDER/server and FOLDER/client, each the contents of one Kubernetes Secret, valid for a
year. Run it again to renew them: the authority, FOLDER/ca.key, is made once and lasts ten years.
NAMESPACE is warpline and CLUSTER_DOMAIN is cluster.local by default. Needs OpenSSL 3.
USAGE
  exit 2
esac
folder=$1
service=warpline.${2:-warpline}
domain=${3:-cluster.local}

# new_certificate NAME OPTIONS...
new_certificate() {
  name=$1
  shift
  openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$name.key"
  openssl req -x509 -config /dev/null -key "$name.key" -out "$name.crt" "$@"
}

# issue ROLE OPTIONS... The certificate is good for that role alone, so a client cannot pose as a
# server.
issue() {
  role=$1
  shift
  mkdir -p "$role"
  new_certificate "$role/tls" -subj "/CN=warpline-$role" -days 365 -CA ca.crt -CAkey ca.key \
    -addext basicConstraints=critical,CA:FALSE -addext keyUsage=critical,digitalSignature \
    -addext "extendedKeyUsage=${role}Auth" "$@"
  cp ca.crt "$role"
}

umask 077
mkdir -p "$folder"
cd "$folder"
if [ ! -e ca.crt ]; then
  new_certificate ca -subj /CN=warpline-ca -days 3650 \
    -addext basicConstraints=critical,CA:TRUE,pathlen:0 -addext keyUsage=critical,keyCertSign
  echo '*.key' >>.gitignore
elif [ ! -e ca.key ]; then
  echo "$0: $folder has ca.crt but no ca.key; put the key back, or use a new folder" >&2
  exit 1
fi
issue server \
  -addext "subjectAltName=DNS:warpline,DNS:$service,DNS:$service.svc,DNS:$service.svc.$domain"
issue client

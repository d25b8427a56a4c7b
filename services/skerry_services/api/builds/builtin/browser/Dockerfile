FROM base
# A step is saved or lost as a whole, so dpkg need not sync each file.
RUN apt-get update -o Acquire::Languages=none \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io -o Dpkg::Use-Pty=0 \
        chromium-headless-shell fonts-dejavu-core libnss3-tools \
    && apt-get clean && rm -r /var/lib/apt/lists/*
# As root, Chromium would have to give up its own sandbox.
USER user
# It takes its roots from NSS, and not from the system's bundle.
RUN mkdir -p ~/.pki/nssdb && certutil -N -d sql:$HOME/.pki/nssdb --empty-password \
    && certutil -A -d sql:$HOME/.pki/nssdb -n skerry -t C,, \
        -i /usr/local/share/ca-certificates/skerry.crt
HEALTHCHECK CMD curl --silent --fail http://127.0.0.1:9222/json/version
CMD ["chromium-headless-shell", "--remote-debugging-port=9222", "--disable-gpu", "--disable-quic"]

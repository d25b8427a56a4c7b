# Stand-ins for the images that docker-compose.yml would pull: the same programs, from Debian and
# conda-forge, with the users, folders and entry points that the file counts on.
FROM stand-in/debian AS common
RUN apt-get update && apt-get install --yes --no-install-recommends passwd wget

FROM common AS postgres
RUN DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends postgresql \
    && install -d -o postgres -g postgres -m 700 /var/lib/postgresql/data
ENV PGDATA=/var/lib/postgresql/data PATH=/usr/lib/postgresql/17/bin:$PATH
COPY start-postgres /usr/local/bin/
STOPSIGNAL SIGINT
ENTRYPOINT ["start-postgres"]

FROM common AS s3
RUN useradd seaweed && install -d -o seaweed /data
COPY --from=s3-program weed /usr/bin/
WORKDIR /data

FROM common AS jaeger
COPY --from=jaeger-program jaeger-all-in-one /usr/bin/
USER 10001
ENTRYPOINT ["jaeger-all-in-one"]

FROM common AS prometheus
RUN install -d -o nobody /prometheus
COPY --from=prometheus-program prometheus /usr/bin/
USER nobody
ENTRYPOINT ["prometheus"]

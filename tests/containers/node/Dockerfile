# A host under systemd with what kubeadm needs, and the images that its kubelet runs.
ARG BASE_IMAGE
ARG COORDINATOR_IMAGE

FROM ${BASE_IMAGE} AS pause
CMD ["sleep", "infinity"]

FROM ${BASE_IMAGE} AS control-plane
COPY control-plane/ /usr/local/bin/

FROM ${COORDINATOR_IMAGE} AS coordinator

# The released source, on the present packages.
FROM coordinator AS released
USER 0
RUN rm -r /opt/venv/lib/python3.11/site-packages/coordinator
COPY released /opt/venv/lib/python3.11/site-packages/coordinator
USER 10001

# The machine that outlives the cluster. It serves the bucket, and is a client of the API.
FROM coordinator AS workstation
USER 0
COPY workstation/ /usr/local/bin/
ENV KUBECONFIG=/root/kubeconfig
ENTRYPOINT []

# It has no Python, no coordinator and no etcd program.
FROM scratch AS node
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin
ADD node.tar /
RUN dpkg-query --show --showformat='${db:Status-Status} ${Package}\n' '*python*' \
    | sed -n 's/^installed //p' | xargs dpkg --purge
COPY host/ /usr/local/bin/
COPY containerd.toml /etc/containerd/config.toml
COPY cni.json /etc/cni/net.d/10-ptp.conf
COPY kubelet.service /etc/systemd/system/
COPY boot.sh /
# Nothing starts but the journal. The rest of a boot would set kernel options and load modules.
RUN find /etc/systemd/system /lib/systemd/system -path '*.wants/*' ! -name 'systemd-journald*' -delete
ENV container=docker KUBECONFIG=/etc/kubernetes/admin.conf
ENTRYPOINT ["sh", "/boot.sh"]

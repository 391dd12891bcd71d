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

# It keeps /opt/venv and /opt/etcd for the test of the systemd unit.
FROM coordinator AS node
USER 0
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin
ADD node.tar /
COPY host/ /usr/local/bin/
COPY containerd.toml /etc/containerd/config.toml
COPY cni.json /etc/cni/net.d/10-ptp.conf
COPY kubelet.service /etc/systemd/system/
COPY boot.sh /
# Nothing starts but the journal. The rest of a boot would set kernel options and load modules.
RUN find /etc/systemd/system /lib/systemd/system -path '*.wants/*' ! -name 'systemd-journald*' -delete
ENV container=docker KUBECONFIG=/etc/kubernetes/admin.conf
ENTRYPOINT ["sh", "/boot.sh"]

# Two workers that run rankrun's daemon, and a job that launches on them over QUIC. No pod has sshd.
# The image comes from Containerfile. Make the keys first; each side gets only its own private key:
#
#   rankrun daemon keys --dir keys
#   kubectl create secret generic rankrun-worker --from-file=keys/daemon.key --from-file=keys/user.pub
#   kubectl create secret generic rankrun-launcher --from-file=keys/user.key --from-file=keys/daemon.pub
#   kubectl apply -f kubernetes.yaml
#   kubectl logs -f job/hello
#
# It passes kubernetes-validate, and the pods' scripts have run on test hosts. It has not been run on Kubernetes.
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  selector: {app: rankrun-worker}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: workers
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: rankrun-worker}
  template:
    metadata:
      labels: {app: rankrun-worker}
    spec:
      # The pod's first process then reaps what a job leaves to it.
      shareProcessNamespace: true
      containers:
        - name: daemon
          image: rankrun:latest
          imagePullPolicy: IfNotPresent
          # A secret's files belong to root, and rankrun takes only keys that are the user's alone.
          command:
            - sh
            - -ec
            - |
              install -D -m 600 -t "$HOME/.local/state/rankrun" /keys/*
              exec rankrun daemon serve --port 21000
          readinessProbe:
            tcpSocket: {port: 21000}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: keys, secret: {secretName: rankrun-worker}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hello
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 600
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: launcher
          image: rankrun:latest
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -ec
            - |
              install -D -m 600 -t "$HOME/.local/state/rankrun" /keys/*
              export RANKRUN_DAEMON_PORT=21000
              hosts='worker-[0-1].workers'
              until rankrun daemon status -hosts "$hosts"; do sleep 1; done
              exec rankrun -launcher quic -hosts "$hosts" -ppn 2 -n 4 hello
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - {name: keys, secret: {secretName: rankrun-launcher}}

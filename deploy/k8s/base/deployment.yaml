apiVersion: apps/v1
kind: Deployment
metadata:
  name: warpline
  namespace: warpline
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: warpline
  strategy:
    # An old pod leaves first, so a rollout needs no spare GPU. The share is never less than a pod.
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 10%
  # Time for clients to find a new pod before the next old one goes: the connection age, plus the
  # 30 s for which cluster DNS may cache an answer.
  minReadySeconds: 60
  template:
    metadata:
      labels:
        app.kubernetes.io/name: warpline
    spec:
      # An image holds programs for one kind of processor. The arm64 component changes this.
      nodeSelector:
        kubernetes.io/arch: amd64
      automountServiceAccountToken: false
      # Longer than --drain-delay and --drain-timeout, plus 2 s for the last launches.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: warpline
          args:
            - --listen=$(LISTEN)
            # The brackets suit an IPv4 address too.
            - --admin-listen=[$(POD_IP)]:9090
            - --tls-cert=/etc/warpline/tls/tls.crt
            - --tls-key=/etc/warpline/tls/tls.key
            - --tls-client-ca=/etc/warpline/tls/ca.crt
            # A client looks the Service up again, and finds new pods, when a connection closes.
            - --max-connection-age=30
            - --drain-delay=5
            - --drain-timeout=20
            - --log-format=json
            - --max-message-bytes=$(MAX_MESSAGE_BYTES)
            - --max-receiving=$(MAX_RECEIVING)
            - --max-admitted-bytes=$(MAX_ADMITTED_BYTES)
            - --max-weights-bytes=$(MAX_WEIGHTS_BYTES)
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Variables, so that a patch can change them by name.
            - {name: LISTEN, value: "[::]:50051"}
            - {name: MAX_MESSAGE_BYTES, value: 256MiB}
            - {name: MAX_RECEIVING, value: "16"}
            - {name: MAX_ADMITTED_BYTES, value: 2GiB}
            - {name: MAX_WEIGHTS_BYTES, value: 8GiB}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: admin, containerPort: 9090}
          # The memory follows from the limits above: see docs/operations.md. There is no CPU limit,
          # since throttling would stall calls that take microseconds.
          resources:
            requests: {cpu: "8", memory: 10Gi}
            limits: {memory: 10Gi}
          # The admin port opens once the kernels are checked and the weights are loaded.
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tls, mountPath: /etc/warpline/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: warpline-server-tls
            defaultMode: 0440

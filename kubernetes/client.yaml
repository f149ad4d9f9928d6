# A gRPC client, which dials the listener beside it at 127.0.0.1:7000.
# Set the two images and ZKLB_ZK. See docs/operating/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # As an init container that keeps running, it starts before the client and stops after it.
        - name: zklb
          image: zklb
          restartPolicy: Always
          command: [client-runner]
          args: [--service=api, --listen=7000, --protocol=grpc, "--admin=0.0.0.0:9090", --cache-file=/cache/api.json]
          env:
            - {name: ZKLB_ZK, value: zookeeper}
          ports:
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
          volumeMounts:
            - {name: cache, mountPath: /cache}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: web
          image: web
          env:
            - {name: API_ADDRESS, value: "127.0.0.1:7000"}
          securityContext: *restricted
      volumes:
        - {name: cache, emptyDir: {}}

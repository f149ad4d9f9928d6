# A gRPC server with an observer beside it. It needs no Service, because its clients find it through ZooKeeper.
# Set the two images and ZKLB_ZK. See docs/operating/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 3
  selector:
    matchLabels: {app: api}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: api}
    spec:
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: api
          image: api
          ports:
            - {name: grpc, containerPort: 50051}
          lifecycle:
            # The observer gets SIGTERM at once. The program must serve until that has drained it.
            preStop:
              sleep: {seconds: 12}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
        # It is no init container, which would be stopped only after the program.
        - name: zklb
          image: zklb
          command: [work-server]
          args: [--service=api, "--observe=0.0.0.0:50051", --protocol=grpc, --drain-timeout=10s, "--admin=0.0.0.0:9090"]
          env:
            - {name: ZKLB_ZK, value: zookeeper}
          ports:
            - {name: admin, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
          securityContext: *restricted

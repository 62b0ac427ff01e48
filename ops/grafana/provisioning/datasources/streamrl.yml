apiVersion: 1
datasources:
  - {name: Prometheus, uid: streamrl-prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090"}
  - name: Store
    uid: streamrl-store
    type: grafana-postgresql-datasource
    url: postgres:5432
    user: reader
    jsonData: {database: streamrl, sslmode: disable, postgresVersion: 1500}
    secureJsonData: {password: $READER_PASSWORD}

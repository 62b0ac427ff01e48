-- The role with which Grafana, and people, read the store.
\getenv password READER_PASSWORD
CREATE ROLE reader LOGIN PASSWORD :'password' IN ROLE pg_read_all_data;

-- A database as format 0006 wrote it. Never edit or regenerate it: add a file for each new format.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0006');
CREATE TABLE bookings (
	id TEXT NOT NULL,
	revision BIGINT NOT NULL,
	ended_at DOUBLE,
	content TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "bookings" VALUES('fans',12,NULL,'{"kind":"maintenance","id":"fans","start":1800090000.0,"duration":14400.0,"node":"a","reason":"new fans"}');
INSERT INTO "bookings" VALUES('deadline',13,NULL,'{"kind":"reservation","id":"deadline","start":1800000000.0,"duration":86400.0,"has_begun":true,"request":{"gpus":1000,"user":"user-1"},"members":[{"id":"worker-0","role":"worker","rank":0,"node":"a","address":"127.232.183.190","gpus":[{"uuid":"GPU-a-4","index":4,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504}]}],"by_admin":true,"key":"k","used_until":1800000090.0,"problem":"a is down"}');
CREATE TABLE card_drains (
	uuid TEXT NOT NULL,
	reason TEXT,
	revision BIGINT NOT NULL,
	PRIMARY KEY (uuid)
);
INSERT INTO "card_drains" VALUES('GPU-a-5','fan',11);
CREATE TABLE drains (
	node TEXT NOT NULL,
	reason TEXT,
	revision BIGINT NOT NULL,
	PRIMARY KEY (node)
);
INSERT INTO "drains" VALUES('b','new fans',10);
CREATE TABLE events (
	id INTEGER NOT NULL, 
	time DOUBLE NOT NULL, 
	kind TEXT NOT NULL, 
	action TEXT NOT NULL, 
	subject TEXT NOT NULL, 
	"before" TEXT, 
	"after" TEXT, 
	reason TEXT, 
	actor TEXT, 
	node TEXT, 
	gpu TEXT, 
	user_name TEXT, 
	team TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "events" VALUES(4398046511127,1800000100.0,'drain','drained','a','in service','drained','new fans','ops','a',NULL,NULL,NULL);
CREATE TABLE gpu_time (
	day INTEGER NOT NULL, 
	user_name TEXT NOT NULL, 
	team TEXT NOT NULL, 
	gpu_model TEXT NOT NULL, 
	granted DOUBLE NOT NULL, 
	measured DOUBLE NOT NULL, 
	used DOUBLE NOT NULL, 
	hand_started DOUBLE NOT NULL, 
	idle DOUBLE NOT NULL, 
	unavailable DOUBLE NOT NULL, 
	PRIMARY KEY (day, user_name, team, gpu_model)
);
INSERT INTO "gpu_time" VALUES(20833,'user-1','','',100.0,85.0,42.5,0.0,0.0,0.0);
INSERT INTO "gpu_time" VALUES(20833,'anonymous','vision','',90.0,0.0,0.0,0.0,0.0,0.0);
CREATE TABLE leases (
	id TEXT NOT NULL,
	serial BIGINT NOT NULL,
	revision BIGINT NOT NULL,
	state TEXT NOT NULL,
	user_name TEXT NOT NULL,
	team TEXT,
	job TEXT,
	request TEXT NOT NULL,
	members TEXT NOT NULL,
	granted_at DOUBLE,
	expires_at DOUBLE NOT NULL,
	ended_at DOUBLE,
	stopped BOOLEAN NOT NULL,
	idempotency_key TEXT,
	request_digest TEXT, returned TEXT, idle_since DOUBLE, idle_seen_at DOUBLE, end_reason TEXT, waiting TEXT, exit_code INTEGER, usage_summary TEXT, notice TEXT, outlasted_hold BOOLEAN DEFAULT 0 NOT NULL, warning TEXT, asked TEXT,
	PRIMARY KEY (id)
);
INSERT INTO "leases" VALUES('orphaned',1,14,'orphaned','anonymous',NULL,NULL,'{"gpus":1000,"ttl":10.0}','[{"id":"worker-0","role":"worker","rank":0,"node":"b","address":"127.113.190.239","gpus":[{"uuid":"GPU-b-0","index":0,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504}],"ports":[29500],"booted_at":1700000000.0,"lost":true}]',1800000000.001,1800000010.001,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('expired',2,13,'expired','anonymous',NULL,NULL,'{"cpus":1000,"ttl":10.0}','[{"id":"worker-0","role":"worker","rank":0,"node":"b","address":"127.113.190.239","cpus":1000,"ports":[29501],"booted_at":1700000000.0}]',1800000000.001,1800000010.001,1.80000009000199985495e+09,0,NULL,NULL,NULL,1800000000.001,1800000000.001,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('reclaimed',3,15,'expired','anonymous','vision',NULL,'{"gpus":1000,"team":"vision"}','[{"id":"worker-0","role":"worker","rank":0,"node":"b","address":"127.113.190.239","gpus":[{"uuid":"GPU-b-1","index":1,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504}],"ports":[29502],"booted_at":1700000000.0,"lost":true}]',1800000000.001,1800003600.001,1.80000009000199985495e+09,0,NULL,NULL,NULL,1800000000.001,1800000000.001,'rule idle took it back after 1m30s idle',NULL,NULL,NULL,NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('released',4,21,'released','anonymous',NULL,NULL,'{"cpus":1000}','[{"id":"worker-0","role":"worker","rank":0,"node":"b","address":"127.113.190.239","cpus":1000,"ports":[29503],"booted_at":1700000000.0}]',1800000000.001,1800003600.001,1800000000.001,1,NULL,NULL,NULL,1800000000.001,1800000000.001,'its job reached its max_runtime',NULL,143,'{"peak_memory":8589934592,"peak_vram":17179869184,"mean_load":0.25,"load_readings":12}',NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('total',6,22,'active','anonymous',NULL,NULL,'{"total":{"gpus":3000,"cpus":100000,"memory":8589934592},"uneven":true,"mix_models":true,"same":["rack"],"spread":"row","near":[52.4,4.9],"resident":"m"}','[{"id":"worker-0","role":"worker","rank":0,"node":"b","address":"127.113.190.239","cpus":50000,"memory":4294967296,"gpus":[{"uuid":"GPU-b-2","index":2,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504}],"ports":[29503],"booted_at":1700000000.0,"lost":true},{"id":"worker-1","role":"worker","rank":1,"node":"a","address":"127.232.183.190","cpus":50000,"memory":4294967296,"gpus":[{"uuid":"GPU-a-0","index":0,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504},{"uuid":"GPU-a-1","index":1,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504}],"booted_at":1700000000.0}]',1800000000.001,1800003600.001,NULL,0,NULL,NULL,NULL,1800000000.001,1800000000.001,NULL,NULL,NULL,NULL,'{"preempt_at":1800000130.0,"reason":"the waiting lease held needs its room"}',0,'{"rule":"no-parking","since":1800000000.0,"reclaim_at":1800007200.0,"trial":true,"is_due":true}','{"gpus":1000}');
INSERT INTO "leases" VALUES('groups',7,20,'active','anonymous',NULL,NULL,'{"groups":[{"name":"x","workers":2,"gpus":500,"gpu_model":["H100"]},{"name":"y","cpus":1000,"select":[["rack",["r1"]]]}],"head":{"cpus":1000,"memory":2147483648},"colocate":true,"near":"head","ports":2}','[{"id":"head","role":"head","rank":null,"node":"a","address":"127.232.183.190","cpus":1000,"memory":2147483648,"ports":[29500,29501],"booted_at":1700000000.0},{"id":"worker-0","role":"worker","rank":0,"node":"a","address":"127.232.183.190","gpus":[{"uuid":"GPU-a-2","index":2,"model":"NVIDIA H100 80GB HBM3","share":500,"vram":42508746752}],"ports":[29502,29503],"group":"x","booted_at":1700000000.0},{"id":"worker-2","role":"worker","rank":2,"node":"a","address":"127.232.183.190","cpus":1000,"ports":[29506,29507],"group":"y","booted_at":1700000000.0}]',1800000000.001,1800003600.001,NULL,0,NULL,NULL,'[{"member":{"id":"worker-1","role":"worker","rank":1,"node":"a","address":"127.232.183.190","gpus":[{"uuid":"GPU-a-2","index":2,"model":"NVIDIA H100 80GB HBM3","share":500,"vram":42508746752}],"ports":[29504,29505],"group":"x","booted_at":1700000000.0},"ended_at":1800000000.001,"stopped":true}]',1800000000.001,1800000000.001,NULL,'{"since":1799999000.0}',NULL,NULL,NULL,1,NULL,NULL);
INSERT INTO "leases" VALUES('adopted',9,17,'active','user-1',NULL,NULL,'{"gpus":1000,"user":"user-1","adopted":true}','[{"id":"worker-0","role":"worker","rank":0,"node":"b","address":"127.113.190.239","gpus":[{"uuid":"GPU-b-3","index":3,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504,"foreign_at_grant":1073741824}],"ports":[29504],"booted_at":1700000000.0,"lost":true}]',1800000000.001,1800003600.001,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('held',18,18,'queued','user-2','vision',NULL,'{"user":"user-2","team":"vision","priority":2,"total":{"gpus":3000,"cpus":100000,"memory":8589934592},"uneven":true,"mix_models":true,"same":["rack"],"spread":"row","near":[52.4,4.9],"resident":"m"}','[]',1800000100.0,1800003700.0,NULL,0,'key-2','5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e',NULL,NULL,NULL,NULL,'{"since":1800000100.0,"hold":{"members":[{"id":"worker-0","role":"worker","rank":0,"node":"b","address":"127.113.190.239","cpus":50000,"memory":4294967296,"gpus":[{"uuid":"GPU-b-2","index":2,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504}],"ports":[29503],"booted_at":1700000000.0},{"id":"worker-1","role":"worker","rank":1,"node":"a","address":"127.232.183.190","cpus":50000,"memory":4294967296,"gpus":[{"uuid":"GPU-a-0","index":0,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504},{"uuid":"GPU-a-1","index":1,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504}],"booted_at":1700000000.0}],"since":1800000130.0,"starts_by":1800007300.0},"held_for":12.5}',NULL,NULL,NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('cancelled',19,19,'cancelled','anonymous',NULL,NULL,'{"gpus":4000}','[]',1800000101.0,1800003701.0,1800000109.0,0,NULL,NULL,NULL,NULL,NULL,NULL,'{"since":1800000101.0}',NULL,NULL,NULL,0,NULL,NULL);
CREATE TABLE meter (
	id INTEGER NOT NULL,
	counted_until DOUBLE NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "meter" VALUES(1,1800000100.0);
CREATE TABLE newcomers (
	address TEXT NOT NULL,
	node TEXT NOT NULL,
	since DOUBLE NOT NULL,
	heard_at DOUBLE NOT NULL,
	PRIMARY KEY (address)
);
INSERT INTO "newcomers" VALUES('127.0.0.1:3','wait',1800000040.0,1800000100.0);
CREATE TABLE nodes (
	name TEXT NOT NULL,
	spec TEXT NOT NULL,
	seen_at DOUBLE,
	PRIMARY KEY (name)
);
INSERT INTO "nodes" VALUES('a','{"name":"a","instance":"a:10835","address":"127.232.183.190","arch":"x86_64","labels":{"job":"promalloc","instance":"a:10835","rack":"r1","row":"x"},"cpus":64000,"memory":549755813888,"disk":4398046511104,"gpus":[{"uuid":"GPU-a-0","index":0,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0,"numa":0,"links":[1]},{"uuid":"GPU-a-1","index":1,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0,"numa":0,"links":[0]},{"uuid":"GPU-a-2","index":2,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0,"numa":0},{"uuid":"GPU-a-3","index":3,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0,"numa":0},{"uuid":"GPU-a-4","index":4,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0,"numa":0},{"uuid":"GPU-a-5","index":5,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0,"numa":0}]}',1800000000.0);
INSERT INTO "nodes" VALUES('b','{"name":"b","instance":"b:10835","address":"127.113.190.239","arch":"x86_64","labels":{"job":"promalloc","instance":"b:10835","rack":"r1","row":"y"},"cpus":64000,"memory":549755813888,"disk":4398046511104,"gpus":[{"uuid":"GPU-b-0","index":0,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0},{"uuid":"GPU-b-1","index":1,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0},{"uuid":"GPU-b-2","index":2,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0},{"uuid":"GPU-b-3","index":3,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0}]}',1800000000.0);
CREATE TABLE revision (
	id INTEGER NOT NULL,
	number BIGINT NOT NULL, pruned BIGINT DEFAULT '0' NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "revision" VALUES(1,24,3);
CREATE TABLE targets (
	address TEXT NOT NULL,
	node TEXT NOT NULL,
	accepted BOOLEAN NOT NULL,
	decided_at DOUBLE NOT NULL,
	PRIMARY KEY (address)
);
INSERT INTO "targets" VALUES('127.0.0.1:1','accept',1,1800000000.001);
INSERT INTO "targets" VALUES('127.0.0.1:2','reject',0,1800000000.001);
CREATE TABLE tokens (
	id TEXT NOT NULL, 
	revision BIGINT NOT NULL, 
	content TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "tokens" VALUES('0123456789',24,'{"token":{"id":"0123456789","role":"user","user":"user-1","team":"vision","created_at":"2027-01-15T08:00:00Z","sha256":"aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa","other_teams":["nlp"],"expires_at":"2028-01-01T00:00:00Z"},"is_revoked":false}');
CREATE INDEX bookings_by_revision ON bookings (revision);
CREATE INDEX leases_by_serial ON leases (serial);
CREATE INDEX leases_by_revision ON leases (revision);
CREATE INDEX leases_by_end ON leases (ended_at, expires_at);
CREATE UNIQUE INDEX leases_by_key ON leases (user_name, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX events_by_subject ON events (subject);
CREATE INDEX tokens_by_revision ON tokens (revision);
COMMIT;

-- A database as format 0001 wrote it. Never edit or regenerate it: add a file for each new format.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE drains (
	node TEXT NOT NULL,
	reason TEXT,
	revision BIGINT NOT NULL,
	PRIMARY KEY (node)
);
INSERT INTO "drains" VALUES('mig',NULL,13);
INSERT INTO "drains" VALUES('spare','new fans',14);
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
	request_digest TEXT,
	PRIMARY KEY (id)
);
INSERT INTO "leases" VALUES('released',1,2,'released','anonymous',NULL,NULL,'{"gpus":1000,"gpu_model":["H100"]}','[{"id":"worker-0","role":"worker","rank":0,"node":"big","address":"10.211.251.226","gpus":[{"uuid":"GPU-big-0","index":0,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504,"foreign_at_grant":1048576}],"ports":[29500],"foreign_cpus_at_grant":2000,"foreign_memory_at_grant":4294967296}]',1800000000.001,1800003600.001,1800000000.001,1,NULL,NULL);
INSERT INTO "leases" VALUES('expired',3,5,'expired','anonymous',NULL,NULL,'{"cpus":1000,"ttl":10.0}','[{"id":"worker-0","role":"worker","rank":0,"node":"spare","address":"10.122.171.226","cpus":1000,"ports":[29500]}]',1800000000.001,1800000010.001,1.80000001500199985505e+09,0,NULL,NULL);
INSERT INTO "leases" VALUES('orphaned',4,6,'orphaned','anonymous',NULL,NULL,'{"gpus":1000,"gpu_model":["H100"],"ttl":10.0}','[{"id":"worker-0","role":"worker","rank":0,"node":"big","address":"10.211.251.226","gpus":[{"uuid":"GPU-big-0","index":0,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504}],"ports":[29500],"foreign_cpus_at_grant":2000,"foreign_memory_at_grant":4294967296}]',1800000000.001,1800000010.001,NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('whole',7,7,'active','user-1','vision','café','{"gpus":2000,"cpus":1500,"memory":8589934592,"disk":1073741824,"gpu_model":["H100"],"min_gpu_memory":80000000000,"select":[["pool",["training"]]],"job":"café","user":"user-1","team":"vision","priority":3,"ttl":7200.0,"max_runtime":86400.0}','[{"id":"worker-0","role":"worker","rank":0,"node":"big","address":"10.211.251.226","cpus":1500,"memory":8589934592,"gpus":[{"uuid":"GPU-big-1","index":1,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504,"foreign_at_grant":1048576},{"uuid":"GPU-big-2","index":2,"model":"NVIDIA H100 80GB HBM3","share":1000,"vram":85017493504,"foreign_at_grant":1048576}],"ports":[29501],"foreign_cpus_at_grant":2000,"foreign_memory_at_grant":4294967296}]',1.80000003000299978262e+09,1.80000723000299978253e+09,NULL,0,'key-1','7483e168c404383c9136ba59cc30ad80a8097311ba10bb9706d150793ec164a7');
INSERT INTO "leases" VALUES('share',8,8,'active','anonymous',NULL,NULL,'{"gpus":250,"gpu_model":["H100"]}','[{"id":"worker-0","role":"worker","rank":0,"node":"big","address":"10.211.251.226","gpus":[{"uuid":"GPU-big-3","index":3,"model":"NVIDIA H100 80GB HBM3","share":250,"vram":21254373376,"foreign_at_grant":1048576}],"ports":[29502],"foreign_cpus_at_grant":500}]',1.80000003000299978262e+09,1.80000363000299978257e+09,NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('vram',9,9,'active','anonymous',NULL,NULL,'{"vram":21474836480,"gpu_model":["H100"]}','[{"id":"worker-0","role":"worker","rank":0,"node":"big","address":"10.211.251.226","gpus":[{"uuid":"GPU-big-3","index":3,"model":"NVIDIA H100 80GB HBM3","share":253,"vram":21474836480}],"ports":[29503],"foreign_cpus_at_grant":500}]',1.80000003000299978262e+09,1.80000363000299978257e+09,NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('slice',10,10,'active','anonymous',NULL,NULL,'{"gpus":1000,"gpu_model":["3g.20gb"]}','[{"id":"worker-0","role":"worker","rank":0,"node":"mig","address":"10.216.167.165","gpus":[{"uuid":"MIG-mig-0","index":0,"model":"NVIDIA A100-SXM4-40GB MIG 3g.20gb","share":1000,"vram":20401094656,"parent":"GPU-mig-0"}],"ports":[29500]}]',1.80000003000299978262e+09,1.80000363000299978257e+09,NULL,0,NULL,NULL);
INSERT INTO "leases" VALUES('gang',11,11,'active','anonymous',NULL,NULL,'{"cpus":2000,"workers":2}','[{"id":"worker-0","role":"worker","rank":0,"node":"spare","address":"10.122.171.226","cpus":2000,"ports":[29500]},{"id":"worker-1","role":"worker","rank":1,"node":"mig","address":"10.216.167.165","cpus":2000}]',1.80000003000299978262e+09,1.80000363000299978257e+09,NULL,0,NULL,NULL);
CREATE TABLE nodes (
	name TEXT NOT NULL,
	spec TEXT NOT NULL,
	seen_at DOUBLE,
	PRIMARY KEY (name)
);
INSERT INTO "nodes" VALUES('big','{"name":"big","instance":"big:10835","address":"10.211.251.226","arch":"x86_64","labels":{"job":"promalloc","instance":"big:10835","pool":"training"},"cpus":64000,"memory":549755813888,"disk":4398046511104,"gpus":[{"uuid":"GPU-big-0","index":0,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0},{"uuid":"GPU-big-1","index":1,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0},{"uuid":"GPU-big-2","index":2,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0},{"uuid":"GPU-big-3","index":3,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0},{"uuid":"GPU-big-4","index":4,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0},{"uuid":"GPU-big-5","index":5,"model":"NVIDIA H100 80GB HBM3","memory":85520809984,"usable":85017493504,"compute_capability":9.0}]}',1800000000.0);
INSERT INTO "nodes" VALUES('mig','{"name":"mig","instance":"mig:10835","address":"10.216.167.165","arch":"x86_64","labels":{"job":"promalloc","instance":"mig:10835"},"cpus":64000,"memory":549755813888,"disk":4398046511104,"gpus":[{"uuid":"GPU-mig-0","index":0,"model":"NVIDIA A100-SXM4-40GB","memory":42949672960,"usable":42446356480,"compute_capability":8.0,"split":true},{"uuid":"MIG-mig-0","index":0,"model":"NVIDIA A100-SXM4-40GB MIG 3g.20gb","memory":20401094656,"usable":20401094656,"compute_capability":8.0,"parent":"GPU-mig-0"},{"uuid":"MIG-mig-1","index":0,"model":"NVIDIA A100-SXM4-40GB MIG 3g.20gb","memory":20401094656,"usable":20401094656,"compute_capability":8.0,"parent":"GPU-mig-0"}]}',1800000000.0);
INSERT INTO "nodes" VALUES('spare','{"name":"spare","instance":"spare:10835","address":"10.122.171.226","arch":"x86_64","labels":{"job":"promalloc","instance":"spare:10835"},"cpus":64000,"memory":549755813888,"disk":4398046511104}',1800000000.0);
CREATE TABLE revision (
	id INTEGER NOT NULL,
	number BIGINT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "revision" VALUES(1,14);
CREATE INDEX leases_by_serial ON leases (serial);
CREATE INDEX leases_by_revision ON leases (revision);
CREATE INDEX leases_by_end ON leases (ended_at, expires_at);
CREATE UNIQUE INDEX leases_by_key ON leases (user_name, idempotency_key);
COMMIT;

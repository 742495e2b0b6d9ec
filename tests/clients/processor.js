// A record processor on AWS's client for Node. It notes each record, and checkpoints as that client's sample does.
const fs = require("node:fs");
const kcl = require("aws-kcl");

kcl({
  initialize: (input, done) => done(),
  processRecords({ records, checkpointer }, done) {
    for (const record of records) {
      const { n } = JSON.parse(Buffer.from(record.data, "base64").toString());
      fs.appendFileSync("journal", JSON.stringify({ record: [record.partitionKey, n] }) + "\n");
    }
    checkpointer.checkpoint(records.at(-1).sequenceNumber, () => done());
  },
  leaseLost: (input, done) => done(),
  shardEnded: ({ checkpointer }, done) => checkpointer.checkpoint(() => done()),
  shutdownRequested: ({ checkpointer }, done) => checkpointer.checkpoint(() => done()),
}).run();

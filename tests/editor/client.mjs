// Drives `cake acp` through the protocol's TypeScript SDK. Arguments: the SDK's module, cake.
import { spawn } from "node:child_process";
import { Readable, Writable } from "node:stream";

const acp = await import(process.argv[2]);
const cake = spawn(process.argv[3], ["acp"], { stdio: ["pipe", "pipe", "inherit"] });
const { agent, client } = acp.methods;
const seen = { updates: [], options: [] };

await acp
  .client({ name: "test" })
  .onNotification(client.session.update, ({ params }) => void seen.updates.push(params.update))
  .onRequest(client.session.requestPermission, ({ params }) => {
    seen.options = params.options.map((option) => option.kind);
    const { optionId } = params.options.find((option) => option.kind === "allow_once");
    return { outcome: { outcome: "selected", optionId } };
  })
  .connectWith(
    acp.ndJsonStream(Writable.toWeb(cake.stdin), Readable.toWeb(cake.stdout)),
    async (context) => {
      await context.request(agent.initialize, { protocolVersion: acp.PROTOCOL_VERSION });
      const place = { cwd: process.cwd(), mcpServers: [] };
      const { sessionId, modes } = await context.request(agent.session.new, place);
      seen.modes = modes.availableModes.map((mode) => mode.id);
      const prompt = [{ type: "text", text: "Do it" }];
      seen.stop = (await context.request(agent.session.prompt, { sessionId, prompt })).stopReason;
      await context.request(agent.session.load, { sessionId, ...place });
    },
  );
console.log(JSON.stringify(seen));
cake.stdin.end();

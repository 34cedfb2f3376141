// Every page works without these scripts. They keep it current, and spare some page loads.
import { centreChain } from "./chain.js";
import { startEditor } from "./editor.js";
import { startForms } from "./forms.js";
import { startLists } from "./lists.js";
import { followOutput } from "./output.js";
import { startRefreshing } from "./refresh.js";

centreChain();
startForms();
startLists();
startEditor();
startRefreshing();
followOutput();

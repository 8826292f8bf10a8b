"""Generated transcripts with made-up secrets. The templates are model-labelled.

In a template, PW is a generated password, WORD one that a person might choose, and TOKEN, HEX, UUID and
B64 are what their names say. `{N:alphabet}` is N characters of a vendor's token, which is then the secret.
"""

import base64
import json
import random
import re
import string
import uuid

ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "u": string.ascii_letters + string.digits + "-_",
    "h": "0123456789abcdef",
    "l": string.ascii_lowercase + string.digits,
    "U": string.ascii_uppercase + string.digits,
    "d": string.digits,
}
WORDS = [
    "Summer",
    "dragon",
    "Welcome",
    "hunter",
    "Monkey",
    "orange",
    "Falcon",
    "letmein",
    "localdev",
    "Tr0ub",
]

TUNING = r"""
  password: <PW>
  POSTGRES_PASSWORD: "<WORD>"
      - MYSQL_ROOT_PASSWORD=<WORD>
- name: DB_PASSWORD⏎  value: <PW>
api_key: <TOKEN>
client-secret: '<UUID>'
token: >-⏎  <TOKEN>
{"client_secret": "<TOKEN>"}
{"accessToken":"<TOKEN>","expiresIn":3600}
{"auths": {"registry.test": {"auth": "<B64>"}}}
{"name": "SERVICE_TOKEN", "value": "<HEX>"}
db_password = "<PW>"
secret_key = "<HEX>"
aws_secret_access_key = <B64>
spring.datasource.password=<WORD>
<password><PW></password>
<add key="ApiKey" value="<HEX>" />
<server user="deploy" password="<WORD>"/>
const apiKey = '<TOKEN>';
API_TOKEN: str = "<TOKEN>"
authToken := "<TOKEN>"
private static final String SECRET = "<TOKEN>";
'password' => '<WORD>',
define('DB_PASSWORD', '<PW>');
conn.setPassword("<WORD>");
os.environ["SERVICE_SECRET"] = "<TOKEN>"
os.getenv("JWT_SECRET", "<HEX>")
SECRET_KEY = b"<TOKEN>"
requests.get(url, auth=("bob", "<WORD>"))
ENV NPM_TOKEN <UUID>
mysql --password <PW>
mysql -u root -p<WORD> shop
tool --api-key=<TOKEN> run
["--token", "<TOKEN>"]
sshpass -p '<WORD>' ssh deploy@host
docker login -u bob -p <PW> registry.test
curl -u admin:<PW> https://host.test/
Authorization: Bearer <TOKEN>
curl -H "Authorization: Basic <B64>" host.test
Authorization: token <HEX>
X-Api-Key: <UUID>
Set-Cookie: session=<TOKEN>; Path=/
postgres://app:<WORD>@db:5432/app
mongodb+srv://app:<TOKEN>@cluster.test/
https://<HEX>@git.test/a/b.git
Server=db;User Id=sa;Password=<WORD>;Encrypt=true
AccountName=shop;AccountKey=<B64>;EndpointSuffix=host.test
https://host.test/v1?access_token=<TOKEN>&limit=5
CREATE USER app WITH PASSWORD '<WORD>';
CREATE USER app IDENTIFIED BY '<PW>';
machine host.test login bob password <PW>
the password is <WORD>
**API key:** `<TOKEN>`
<ghp_{36:a}>
<sk-ant-api03-{93:u}AA>
<sk-proj-{100:u}>
<AKIA{16:U}>
<xoxb-{12:d}-{12:d}-{24:a}>
<SG.{22:u}.{43:u}>
<shpat_{32:h}>
<dop_v1_{64:h}>
<dapi{32:h}>
<lin_api_{40:a}>
<gsk_{52:a}>
<SK{32:h}>
<{32:h}-us{2:d}>
<{10:d}:AA{33:u}>
<{14:a}.atlasv1.{67:a}>
smtp:⏎  user: mailer⏎  pass: <PW>
  adminPassword: <WORD>
stringData:⏎  webhook-secret: <HEX>
data:⏎  password: <B64>
vault_db_pass: "<PW>"
    RABBITMQ_DEFAULT_PASS: <WORD>
      GF_SECURITY_ADMIN_PASSWORD: '<PW>'
encryption_key: <B64>
{"refresh_token": "<TOKEN>", "scope": "read"}
{ "SecretAccessKey": "<B64>", "Expiration": "soon" }
{"db": {"user": "shop", "pwd": "<WORD>"}}
{"ParameterKey": "MasterPassword", "ParameterValue": "<PW>"}
{'consumer_secret': '<TOKEN>'}
{"SecretString": "{\"password\":\"<PW>\"}"}
[registry]⏎token = "<TOKEN>"
signing.password=<PW>
sonar.token=<HEX>
DD_API_KEY=<HEX> ./agent
export CLOUDFLARE_API_TOKEN='<TOKEN>'
$env:AZURE_CLIENT_SECRET = "<TOKEN>"
set DB_PWD=<WORD>
<ClientSecret><TOKEN></ClientSecret>
<property name="hibernate.connection.password"><PW></property>
<Resource username="app" password="<PW>" maxTotal="8"/>
<wsse:Password><WORD></wsse:Password>
let access_token: &str = "<TOKEN>";
val storePassword = "<WORD>"
#define WIFI_PASSWORD "<WORD>"
client = Client(api_key="<HEX>", timeout=5)
new Pool({ user: 'shop', password: '<PW>' })
headers = {"X-Auth-Token": "<UUID>"}
config.secret_key_base = '<HEX>'
@password = "<WORD>"
req.Header.Set("X-API-Key", "<TOKEN>")
const secret = process.env.SESSION_SECRET || '<TOKEN>';
props.put("sasl.password", "<PW>");
psql "host=db user=shop password=<PW> sslmode=require"
helm install shop --set auth.rootPassword=<WORD>
kubectl create secret generic db --from-literal=password=<PW>
az login --service-principal --client-secret <TOKEN> --tenant shop
redis-cli -h cache -a <PW> ping
keytool -list -storepass <WORD> -keystore app.jks
openssl pkcs12 -export -passout pass:<WORD>
aws configure set aws_secret_access_key <B64>
ngrok config add-authtoken <TOKEN>
wget --http-password=<PW> host.test/file
> authorization: bearer <TOKEN>
Proxy-Authorization: Basic <B64>
PRIVATE-TOKEN: <TOKEN>
Ocp-Apim-Subscription-Key: <HEX>
"Authorization": "ApiKey <B64>"
redis://:<TOKEN>@cache:6379/0
amqps://worker:<WORD>@queue.test/vhost
jdbc:postgresql://db/shop?user=shop&password=<WORD>&ssl=true
Endpoint=sb://bus.test/;SharedAccessKeyName=root;SharedAccessKey=<B64>
shop:<WORD>@tcp(db:3306)/shop
requirepass <PW>
Generated password for user admin: <PW>
Your new token is <TOKEN>
ALTER ROLE shop ENCRYPTED PASSWORD '<PW>';
<github_pat_{22:a}_{59:a}>
<glpat-{20:u}>
<sk_live_{99:a}>
<AIza{35:u}>
<hf_{34:a}>
<npm_{36:a}>
<xai-{80:a}>
<pplx-{48:a}>
<PMAK-{24:h}-{34:h}>
<sbp_{40:h}>
<tskey-auth-{12:a}-{32:a}>
<ATATT3{180:u}>
<glsa_{32:a}_{8:h}>
<ntn_{11:d}{35:a}>
<key-{32:h}>
"""

# Written after the rules. Whoever changes a rule to fit one of these moves them all up, and writes new ones.
HELD_OUT = r"""
ldap:⏎  bindPassword: "<WORD>"
  sasl_plain_password: <PW>
    MINIO_ROOT_PASSWORD: <PW>
    - KEYCLOAK_ADMIN_PASSWORD=<WORD>
users:⏎- name: admin⏎  user:⏎    token: <TOKEN>
github.com:⏎    oauth_token: <HEX>
  jwtSecret: '<B64>'
ansible_become_pass: <WORD>
{"appId": "shop", "password": "<TOKEN>", "tenant": "main"}
{"token_type":"bearer","id_token":"<TOKEN>"}
{"smtp": {"auth": {"user": "mail", "pass": "<WORD>"}}}
{"Jwt": {"SigningKey": "<B64>"}}
{"key": "ADMIN_PASSWORD", "value": "<WORD>", "type": "string"}
{"apiToken": "<UUID>"}
{"primaryKey": "<B64>", "keyName": "root"}
[pypi]⏎username = bob⏎password = <PW>
[client]⏎password=<WORD>
webhook_secret = '<HEX>'
  administrator_login_password = "<PW>"
PrivateKey = <B64>
rpcpassword=<TOKEN>
psk="<WORD>"
MAIL_PASSWORD=<PW>
declare -x SENTRY_AUTH_TOKEN="<HEX>"
<passphrase><PW></passphrase>
<connection url="db" username="shop" password="<WORD>" />
<string name="maps_api_key"><TOKEN></string>
<property name="password" value="<PW>"/>
<apikey><HEX></apikey>
const CLIENT_SECRET = `<TOKEN>`;
var password = "<WORD>";
static const char *api_token = "<TOKEN>";
cfg := Config{User: "shop", Password: "<PW>"}
stripe.api_key = "<TOKEN>"
app.config['SECRET_KEY'] = '<HEX>'
smtp.login("mail@shop.test", "<WORD>")
.withSecretKey("<B64>")
jwt.sign(claims, { secret: '<TOKEN>' })
$db_pass = '<WORD>';
DriverManager.getConnection(url, "shop", "<WORD>");
PGPASSWORD=<WORD> psql -h db
mysqldump -h db -u shop -p<PW> shop
docker run -e ADMIN_TOKEN=<HEX> shop
terraform apply -var 'db_password=<PW>'
gitlab-runner register --registration-token <TOKEN>
java -Djavax.net.ssl.trustStorePassword=<WORD> -jar shop.jar
mongosh --username shop --password '<PW>'
npm config set //registry.test/:_authToken <UUID>
curl --user 'deploy:<TOKEN>' host.test
curl -d 'grant_type=password&client_secret=<TOKEN>' host.test
-H 'x-goog-api-key: <TOKEN>'
headers: { Authorization: 'Bearer <TOKEN>' }
X-Vault-Token: <UUID>
Authorization: <HEX>
Cookie: theme=dark; sid=<HEX>
mysql+pymysql://shop:<WORD>@db/shop
smtp://mail%40shop.test:<TOKEN>@relay.test:587
Driver={ODBC};Server=db;Uid=shop;Pwd=<PW>;
wss://feed.test/stream?apikey=<HEX>
Use the password <WORD> to sign in.
<gho_{36:a}>
<sk-or-v1-{64:h}>
<xoxp-{12:d}-{12:d}-{13:d}-{32:h}>
<rk_live_{99:a}>
<dckr_pat_{27:u}>
<hvs.{90:u}>
<pul-{40:h}>
<figd_{40:u}>
<r8_{37:a}>
<nvapi-{64:u}>
<dp.st.dev.{43:a}>
<NRAK-{27:U}>
<sq0csp-{43:u}>
<pscale_pw_{43:u}>
<pat{14:a}.{64:h}>
"""

_SLOT = re.compile(r"<(PW|WORD|TOKEN|HEX|UUID|B64|[^<>]*\{\d+:\w\}[^<>]*)>")


def templates(text):
    return text.strip("\n").split("\n")


def _characters(rng, count, alphabet):
    return "".join(rng.choices(ALPHABETS.get(alphabet, alphabet), k=count))


def _value(rng, slot):
    match slot:
        case "PW":
            return _characters(rng, rng.randint(12, 24), ALPHABETS["a"] + rng.choice(["", "!@#%^*-_+"]))
        case "WORD":
            return rng.choice(WORDS) + _characters(rng, rng.randint(2, 4), "d") + rng.choice(["", "!", "#x"])
        case "TOKEN":
            return _characters(rng, rng.randint(20, 64), rng.choice("aul"))
        case "HEX":
            return _characters(rng, rng.choice([32, 40, 64]), "h")
        case "UUID":
            return str(uuid.UUID(int=rng.getrandbits(128)))
        case "B64":
            return base64.b64encode(rng.randbytes(rng.randint(18, 48))).decode()
    return re.sub(r"\{(\d+):(\w)\}", lambda part: _characters(rng, int(part[1]), part[2]), slot)


def transcript_line(text):
    block = {"type": "tool_result", "content": text}
    return (
        json.dumps({"type": "user", "message": {"content": [block]}}, separators=(",", ":")).encode() + b"\n"
    )


def samples(text, each, seed=1):
    """A template, a transcript's line and its secret: printed plainly, with line numbers, or quoted."""
    rng = random.Random(seed)
    for template in templates(text):
        for number in range(each):
            slot = _SLOT.search(template)
            secret = _value(rng, slot[1])
            lines = f"before⏎{template[: slot.start()]}{secret}{template[slot.end() :]}⏎after".split("⏎")
            if number % 3 == 1:
                lines = [f"{index:6}\t{line}" for index, line in enumerate(lines, 8)]
            printed = "\n".join(lines)
            yield (
                template,
                transcript_line(json.dumps({"stdout": printed}) if number % 3 == 2 else printed),
                secret,
            )


def is_found(masker, line, secret):
    """No six characters of the secret may be left in a row, and the line must still be JSON."""
    masked = masker.mask(line, "transcript")[0]
    json.loads(masked)
    start = line.index(secret.encode())
    return not re.search(rb"[^*]{6}", masked[start : start + len(secret)])

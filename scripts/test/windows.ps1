# A mock of the Windows commands that the scripts use. A function hides a cmdlet or a program of its
# name. All state is in $Windows; files are real, and a signature is a line in its file.

$Services = 'HKLM\SYSTEM\CurrentControlSet\Services'
$Control = 'HKLM\SYSTEM\CurrentControlSet\Control'
$Version = 'HKLM\SOFTWARE\Microsoft\Windows NT\CurrentVersion'

# A test-signed, elevated Windows 11 with a WDK, and with things that are not ours.
function Reset-Windows {
    $global:Windows = @{
        Integrity = 12288; Missing = @(); Running = $false; Problem = 0; Failing = ''; Restart = $false
        Serial = 0
        Registry = @{
            $Version = @{ CurrentBuildNumber = '22631' }
            "$Services\ibbus" = @{ ImagePath = 'System32\drivers\ibbus.sys' }
            $Control = @{ SystemStartOptions = ' TESTSIGNING  NOEXECUTE=OPTIN' }
            "$Control\Session Manager\Environment" = @{ PROCESSOR_ARCHITECTURE = 'AMD64' }
        }
        Devices = @(
            [pscustomobject] @{ InstanceId = 'ROOT\OTHER\0000'; HardwareID = $null; Parent = '' }
            [pscustomobject] @{ InstanceId = 'IBA\IPOIB\OTHER'; HardwareID = @('IBA\IPoIB'); Parent = 'PCI\1' }
        )
        Drivers = @([pscustomobject] @{ Driver = 'oem0.inf'; ProviderName = 'Other' })
        Certificates = @{ 'Cert:\LocalMachine\Root\OTHER' = [pscustomobject] @{ Thumbprint = 'OTHER'; FriendlyName = '' } }
    }
}

# Everything that a script can change, as text.
function Get-Snapshot {
    @(
        $Windows.Devices.InstanceId
        $Windows.Drivers.Driver
        $Windows.Certificates.Keys
        foreach ($key in $Windows.Registry.Keys) {
            $Windows.Registry[$key].GetEnumerator() | ForEach-Object { "$key $($_.Key)=$($_.Value)" }
        }
    ) | Sort-Object | Out-String
}

function Invoke-Mock([string] $Tool, [scriptblock] $Body) {
    $global:LASTEXITCODE = if ($Windows.Failing -eq $Tool) { 2 } else { 0 }
    if ($LASTEXITCODE) { "$Tool is broken" } else { & $Body }
}

function whoami.exe { "Mandatory Label Label S-1-16-$($Windows.Integrity)" }

function signtool.exe {
    $thumbprint, $file = $args[-2], $args[-1]
    Invoke-Mock signtool {
        if (-not $Windows.Certificates["Cert:\CurrentUser\My\$thumbprint"]) { throw 'no private key' }
        Add-Content -LiteralPath $file "signed $thumbprint"
    }
}

function inf2cat.exe {
    $folder = $args[0] -replace '^/driver:'
    Invoke-Mock inf2cat { Set-Content -LiteralPath "$folder/ibbus.cat" 'catalog' }
}

function devcon.exe {
    $verb, $inf, $id = $args
    Invoke-Mock devcon {
        $signer = (Get-AuthenticodeSignature -LiteralPath ($inf -replace 'inf$', 'cat')).SignerCertificate
        foreach ($store in 'Root', 'TrustedPublisher') {
            if (-not $Windows.Certificates["Cert:\LocalMachine\$store\$($signer.Thumbprint)"]) { throw "not in $store" }
        }
        if ($verb -eq 'install') {
            $bus = "ROOT\SYSTEM\$((++$Windows.Serial))"
            $Windows.Devices += [pscustomobject] @{ InstanceId = $bus; HardwareID = @($id.ToUpper()); Parent = '' }
            $Windows.Devices += [pscustomobject] @{ InstanceId = "IBA\IPOIB\$($Windows.Serial)"; HardwareID = @('IBA\IPoIB'); Parent = $bus }
        }
        $name = "oem$($signer.Thumbprint).inf"
        if ($name -notin $Windows.Drivers.Driver) { $Windows.Drivers += [pscustomobject] @{ Driver = $name; ProviderName = 'ibbus' } }
        $Windows.Registry["$Services\ibbusrs"] = @{ SoftPorts = 2 }
        $global:LASTEXITCODE = [int] $Windows.Restart
    }
}

function pnputil.exe {
    $verb, $name = $args[0], $args[1]
    Invoke-Mock pnputil {
        switch ($verb) {
            /remove-device { $Windows.Devices = @($Windows.Devices | Where-Object InstanceId -NE $name) }
            /delete-driver { $Windows.Drivers = @($Windows.Drivers | Where-Object Driver -NE $name) }
        }
        if ($Windows.Restart) { $global:LASTEXITCODE = 3010 }
    }
}

function sc.exe {
    $key = "$Services\$($args[1])"
    Invoke-Mock sc { if ($Windows.Registry[$key]) { $Windows.Registry.Remove($key) } else { $global:LASTEXITCODE = 1060 } }
}

function Get-Command([string] $Name) { if ($Name -notin $Windows.Missing) { $Name } }
function Get-Service { [pscustomobject] @{ Status = if ($Windows.Running) { 'Running' } else { 'Stopped' } } }
function Get-PnpDevice { $Windows.Devices }
function Get-WindowsDriver { $Windows.Drivers }

function Get-PnpDeviceProperty([string] $InstanceId, [string] $KeyName) {
    $device = $Windows.Devices | Where-Object InstanceId -EQ $InstanceId
    [pscustomobject] @{ Data = if ($KeyName -like '*Parent') { $device.Parent } else { $Windows.Problem } }
}

function Get-ItemProperty([string] $LiteralPath) {
    $values = $Windows.Registry[$LiteralPath -replace ':']
    if ($values) { [pscustomobject] $values }
}

function New-SelfSignedCertificate([string] $CertStoreLocation) {
    $certificate = [pscustomobject] @{ Thumbprint = "KEY$((++$Windows.Serial))"; FriendlyName = '' }
    $Windows.Certificates["$CertStoreLocation\$($certificate.Thumbprint)"] = $certificate
    $certificate
}

function Get-AuthenticodeSignature([string] $LiteralPath) {
    $signer = if (@(Get-Content -LiteralPath $LiteralPath)[-1] -match '^signed (.*)') {
        [pscustomobject] @{ Thumbprint = $Matches[1] }
    }
    [pscustomobject] @{ SignerCertificate = $signer; SignatureType = 'Authenticode' }
}

function Export-Certificate([object] $Cert, [string] $FilePath) { Set-Content -LiteralPath $FilePath $Cert.Thumbprint }

function Import-Certificate([string] $FilePath, [string] $CertStoreLocation) {
    $thumbprint = Get-Content -LiteralPath $FilePath
    $Windows.Certificates["$CertStoreLocation\$thumbprint"] = [pscustomobject] @{ Thumbprint = "$thumbprint"; FriendlyName = '' }
}

function Test-Path([string] $Path, [string] $LiteralPath) {
    if ($Path) { $Windows.Certificates.Contains($Path) } else { [IO.File]::Exists($LiteralPath) }
}

function Get-Item([string] $Path) {
    if ($Path -like 'Cert:*') { $Windows.Certificates[$Path] } else { Microsoft.PowerShell.Management\Get-Item $Path -ErrorAction Ignore }
}

function Get-ChildItem([string] $Path) {
    @($Windows.Certificates.Keys) -like "$Path\*" | ForEach-Object { $Windows.Certificates[$_] }
}

function Remove-Item([string] $Path, [switch] $DeleteKey) {
    if ($Path -like '*\My\*' -and -not $DeleteKey) { throw 'the private key stays on the disk' }
    $Windows.Certificates.Remove($Path)
}
